"""Finds the images, keeps them as uint8 N×H×W×C, and sets some aside for evaluation."""

import dataclasses
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastmmd._readers.arrays import LABEL_NAMES, archive_names
from fastmmd._readers.images import read_pictures, typical_side
from fastmmd.data import as_images, image_files, load_array, load_images

from ._config import LARGEST_SIDE, Config
from ._run_folder import CONFIG, PICTURES, PREVIEWS, holds_run
from ._state import Facts

DOWNLOADS = Path("data")
TORCHVISION = {"mnist": ("MNIST", "MNIST"), "cifar10": ("CIFAR10", "cifar-10-batches-py")}
CELEBA_FOLDERS = ("celeba/img_align_celeba", "img_align_celeba")
FOLDER_SIDE = 64


@dataclass(frozen=True)
class Dataset:
    images: Tensor
    held_out: Tensor
    labels: Tensor | None = None  # indices into `classes`
    classes: tuple[str, ...] = ()

    def facts(self) -> Facts:
        digest = hashlib.sha256()
        for part in (*self.images.split(1024), *(() if self.labels is None else (self.labels,))):
            digest.update(part.contiguous().numpy().data)
        return {"shape": tuple(self.images.shape), "sha256": digest.hexdigest(), "classes": self.classes}


def to_float(images: Tensor) -> Tensor:
    """uint8 N×H×W×C to N×C×H×W in [−1, 1], still channels-last in memory."""
    return (images / 127.5).sub_(1).permute(0, 3, 1, 2)


def to_bytes(images: Tensor) -> Tensor:
    return (
        ((images.float() + 1) * 127.5)
        .round_()
        .clamp_(0, 255)
        .to(torch.uint8)
        .permute(0, 2, 3, 1)
        .contiguous()
    )


def load_dataset(config: Config, known: Facts | None = None) -> Dataset:
    """`known` are the facts of a run that has read these data before."""
    path = None if config.data is None else Path(config.data).expanduser()
    if path is not None and not path.exists():
        raise FileNotFoundError(f"--data {path} does not exist")
    if path is None and config.dataset == "images":
        raise ValueError("images needs --data: a folder of images, or a .npz or .npy file")
    if path is None and config.dataset == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        return _from_arrays(
            config, as_images(torch.tensor(digits.images / 16)), torch.tensor(digits.target), None
        )
    if path is not None and (path.is_file() or (path / "train.npz").is_file()):
        return _from_files(config, path)
    if config.dataset in TORCHVISION:
        roots = [DOWNLOADS] if path is None else [path, *list(path.resolve().parents)[:2]]
        marker = TORCHVISION[config.dataset][1]
        for root in roots:
            if path is None or (
                (root / marker).is_dir() and (root == path or marker in path.resolve().parts[-2:])
            ):
                return _from_torchvision(config, root, download=path is None)
    if path is None:
        path = DOWNLOADS
        if not (path / CELEBA_FOLDERS[0]).is_dir():
            _open_torchvision("CelebA", path, True, split="all")
    if config.dataset == "celeba":
        path = next((path / folder for folder in CELEBA_FOLDERS if (path / folder).is_dir()), path)
    return _from_folder(config, path, known)


def read_images(path: Path, config: Config, side: int | None = None) -> Tensor:
    """An image array or folder, read with the run's settings."""
    if path.is_dir():
        return load_images(image_files(path), side, value_range=config.value_range)
    array = load_array(path, config.key, prefer=_training_key(path))
    return as_images(array, str(path), layout=config.layout, value_range=config.value_range)


def _training_key(path: Path) -> str:
    return "x_train" if "x_train" in (names := archive_names(path)) and "images" not in names else "images"


def _open_torchvision(name: str, root: Path, download: bool, **options: Any) -> Any:
    import torchvision

    try:
        return getattr(torchvision.datasets, name)(str(root), download=download, **options)
    except (OSError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:160]
        raise OSError(
            f"could not {'download' if download else 'read'} {name} ({cause})\n"
            "Supply the files with --data: a torchvision root, a .npz or .npy file, or a folder of images"
        ) from error


def _from_torchvision(config: Config, root: Path, download: bool) -> Dataset:
    train, test = (
        _open_torchvision(TORCHVISION[config.dataset][0], root, download, train=t) for t in (True, False)
    )
    images, held_out = (as_images(torch.as_tensor(split.data)) for split in (train, test))
    return _from_arrays(config, images, torch.as_tensor(train.targets), held_out)


def _from_files(config: Config, path: Path) -> Dataset:
    train, test = (path, None) if path.is_file() else (path / "train.npz", path / "test.npz")
    images, labels = read_images(train, config), None
    names = archive_names(train)
    key = config.key or _training_key(train)
    if config.partition == "labels":
        label_key = next(
            (name for name in (key.replace("x", "y", 1), *LABEL_NAMES) if name != key and name in names), None
        )
        if (
            label_key is not None and train.suffix.lower() == ".npz"
        ):  # They may be text, which no tensor holds.
            try:
                labels = np.load(train)[label_key].squeeze()
            except ValueError as error:
                raise ValueError(
                    f"{label_key} in {train} holds Python objects; save it as numbers or text"
                ) from error
        elif label_key is not None:
            labels = load_array(train, label_key).squeeze().numpy()
        if labels is not None and labels.shape != images.shape[:1]:
            raise ValueError(f"{train} has labels of shape {tuple(labels.shape)} for {len(images)} images")
    held_out = read_images(test, config) if test and test.is_file() else None
    if config.key is None and key == "x_train" and "x_test" in names and held_out is None:
        held_out = read_images(train, dataclasses.replace(config, key="x_test"))
    return _from_arrays(config, images, labels, held_out)


def _from_arrays(config: Config, images: Tensor, labels: Any, held_out: Tensor | None) -> Dataset:
    side = config.size or (FOLDER_SIDE if config.dataset == "celeba" else None)
    if side is None and max(images.shape[1:3]) > LARGEST_SIDE:
        raise ValueError(
            f"the images are {images.shape[2]}×{images.shape[1]}, "
            f"past the limit of {LARGEST_SIDE}; give --size"
        )
    if held_out is None:
        places, swapped = _hold_out_swaps(config, len(images))
        for rows in (images, labels):  # In place: a copy of CelebA would double its 2.5 GB.
            if rows is not None:
                first, second = places.numpy(), swapped.numpy()
                rows[first], rows[second] = rows[second], rows[first]
        images, held_out = images.tensor_split([len(images) - len(places)])
    images = images[: config.limit]
    names = None if labels is None else np.asarray(labels[: len(images)])
    return _labelled(config, resized(images, side), resized(held_out, side), names)


def _without_run_pictures(folder: Path, files: list[Path]) -> list[Path]:
    """A run folder may lie inside the data, or be the data's folder itself."""
    places = {parent for file in files for parent in file.relative_to(folder).parents}
    runs = {place for place in places if (folder / place / CONFIG).is_file() and holds_run(folder / place)}

    def written_by_a_run(name: Path) -> bool:
        own = Path() in runs and (str(name) in PICTURES or name.parts[0] == PREVIEWS)
        return own or any(parent in runs for parent in name.parents[:-1])

    kept = [file for file in files if not written_by_a_run(file.relative_to(folder))] if runs else files
    if not kept:
        raise ValueError(f"{folder} holds no images but those of a run")
    return kept


def _from_folder(config: Config, folder: Path, known: Facts | None) -> Dataset:
    files = _without_run_pictures(folder, image_files(folder))
    places, swapped = _hold_out_swaps(config, len(files))
    for first, second in zip(places.tolist(), swapped.tolist(), strict=True):
        files[first], files[second] = files[second], files[first]
    available = len(files) - len(places)
    count = min(config.limit or available, available)
    chosen = [files[index * available // count] for index in range(count)]  # spread over all subfolders
    side = config.size or (
        known["shape"][1] if known else FOLDER_SIDE if config.dataset == "celeba" else None
    )
    side = side or min(FOLDER_SIDE, typical_side(files))
    images, sources = read_pictures(chosen + files[available:], side, config.value_range)
    training = [chosen[source] for source in sources if source < count]  # A file may hold several pages.
    names = [file.relative_to(folder).parts[0] for file in training if file.parent != folder]
    images, held_out = images.tensor_split([len(training)])
    return _labelled(config, images, held_out, np.array(names) if len(names) == len(training) else None)


def _hold_out_swaps(config: Config, total: int) -> tuple[Tensor, Tensor]:
    """Pairs of places to swap so that the last rows are an even sample of the set."""
    count = config.hold_out if config.hold_out is not None else min(total // 10, 2000) if total >= 50 else 0
    if 2 * count > total:
        raise ValueError(f"--hold-out {count} is more than half of the {total} images")
    return torch.arange(count) * (total - count) // max(count, 1), torch.arange(total - count, total)


def _labelled(config: Config, images: Tensor, held_out: Tensor, names: np.ndarray | None) -> Dataset:
    if config.partition != "labels" or (names is None and config.recipe == "sharp"):  # which then clusters
        return Dataset(images, held_out)
    if names is None:
        raise ValueError(
            "--partition labels needs labels: a `labels` array in the archive, "
            "or one subfolder for each class"
        )
    classes, labels = np.unique(
        np.char.decode(names) if names.dtype.kind == "S" else names, return_inverse=True
    )
    return Dataset(images, held_out, torch.from_numpy(labels), tuple(str(name) for name in classes))


def resized(images: Tensor, side: int | None) -> Tensor:
    if side is None or images.shape[1:3] == (side, side) or not len(images):
        return images
    import torchvision

    transform = torchvision.transforms.Compose(
        [torchvision.transforms.CenterCrop(min(images.shape[1:3])), torchvision.transforms.Resize(side)]
    )
    result = images.new_empty(len(images), side, side, images.shape[3])
    for source, target in zip(images.split(256), result.split(256), strict=True):
        target.copy_(transform(source.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
    return result
