"""Data sets of images in archives, with their labels and their test split."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .arrays import LABEL_NAMES, archive_names, load_array
from .pixels import as_images


class ImageArchive(NamedTuple):
    """What `load_archive` returns."""

    images: Tensor
    labels: np.ndarray | None
    test_images: Tensor | None


def load_archive(
    path: str | Path,
    key: str | None = None,
    *,
    labels: bool = False,
    layout: str | None = None,
    value_range: str | None = None,
) -> ImageArchive:
    """A data set of images from a file that `load_array` reads, or from a folder that holds `train.npz`.

    Args:
        path: The file or folder.
        key: The array of images; by default `images`, Keras's `x_train`, or the only one beside labels.
        labels: Whether to read the labels, which may be text.
        layout, value_range: See `as_images`.

    Returns:
        uint8 N×H×W×C `images`, their `labels`, and `test_images` from `x_test` or the folder's `test.npz`.
        The last two are None if there are none.

    Raises:
        FileNotFoundError, ValueError: As `load_array` and `as_images` do, or for labels that do not match.

    Example:
        >>> np.savez("set.npz", x_train=np.full((2, 8, 8), 200, np.uint8), y_train=["cat", "dog"])
        >>> images, labels, _ = fastmmd.data.load_archive("set.npz", labels=True)
        >>> images.shape, labels.tolist()
        (torch.Size([2, 8, 8, 1]), ['cat', 'dog'])
    """

    def read(file: Path, name: str | None) -> Tensor:
        array = load_array(file, name, prefer=_usual_key(archive_names(file)))
        return as_images(array, str(file), layout=layout, value_range=value_range)

    path = Path(path)
    train = path / "train.npz" if path.is_dir() else path
    images, names, test_images = read(train, key), archive_names(train), None
    if (path / "test.npz").is_file():
        test_images = read(path / "test.npz", key)
    elif key is None and _usual_key(names) == "x_train" and "x_test" in names:
        test_images = read(train, "x_test")
    found = _labels(train, key or _usual_key(names), names) if labels else None
    if found is not None and found.shape != images.shape[:1]:
        raise ValueError(f"{train} has labels of shape {found.shape} for {len(images)} images")
    return ImageArchive(images, found, test_images)


def _usual_key(names: list[str]) -> str:
    return "x_train" if "x_train" in names and "images" not in names else "images"


def _labels(path: Path, images_key: str, names: list[str]) -> np.ndarray | None:
    candidates = (images_key.replace("x", "y", 1), *LABEL_NAMES)
    key = next((name for name in candidates if name != images_key and name in names), None)
    if key is None:
        return None
    if path.suffix.lower() != ".npz":
        return load_array(path, key).squeeze().numpy()
    try:  # They may be text, which no tensor holds.
        labels = np.load(path)[key].squeeze()
    except ValueError as error:
        raise ValueError(f"{key} in {path} holds Python objects; save it as numbers or text") from error
    return np.char.decode(labels) if labels.dtype.kind == "S" else labels
