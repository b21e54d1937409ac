"""Finds the images, keeps them as uint8 N×H×W×C, and sets some aside for evaluation."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastmmd.data import as_images, fitted, image_files, load_archive, load_images, load_pages, typical_side

from ._config import LARGEST_SIDE, Config
from ._run_folder import without_run_pictures
from ._state import Fingerprint

DOWNLOADS = Path("data")
TORCHVISION = {"mnist": ("MNIST", "MNIST"), "cifar10": ("CIFAR10", "cifar-10-batches-py")}
CELEBA_FOLDERS = ("celeba/img_align_celeba", "img_align_celeba")
FOLDER_SIDE = 64


class Dataset(NamedTuple):
    images: Tensor
    held_out: Tensor
    labels: Tensor | None = None  # indices into `classes`
    classes: tuple[str, ...] = ()

    def resized(self, scale: Callable[[Tensor, int], Tensor], side: int) -> "Dataset":
        return self._replace(images=scale(self.images, side), held_out=scale(self.held_out, side))

    def fingerprint(self) -> Fingerprint:
        digest = hashlib.sha256()
        for part in (*self.images.split(1024), *(() if self.labels is None else (self.labels,))):
            digest.update(part.contiguous().numpy().data)
        return {"shape": tuple(self.images.shape), "sha256": digest.hexdigest(), "classes": self.classes}


def to_float(images: Tensor) -> Tensor:
    """uint8 N×H×W×C to N×C×H×W in [−1, 1], still channels-last in memory."""
    return (images / 127.5).sub_(1).permute(0, 3, 1, 2)


def to_bytes(images: Tensor) -> Tensor:
    levels = ((images.float() + 1) * 127.5).round_().clamp_(0, 255)
    return levels.to(torch.uint8).permute(0, 2, 3, 1).contiguous()


def load_dataset(config: Config, expected: Fingerprint | None = None) -> Dataset:
    """A run that has read its data before knows what is `expected`."""
    dataset = _find_dataset(config, expected["shape"][1] if expected else None)
    if (side := config.size or (FOLDER_SIDE if config.dataset == "celeba" else None)) is not None:
        found, dataset = dataset, dataset.resized(fitted, side)
        if expected and dataset.fingerprint() != expected:  # Earlier runs' arrays were scaled by torchvision.
            dataset = found.resized(_scaled_by_torchvision, side)
    if expected:
        check_fingerprint(config, dataset.fingerprint(), expected)
    return dataset


def check_fingerprint(config: Config, found: Fingerprint, expected: Fingerprint) -> None:
    if found != expected:
        raise ValueError(
            f"the data set in {config.data or config.dataset} is not this run's: its images or labels have "
            f"changed (shape {expected['shape']}, now {found['shape']}); give --data"
        )


def _from_archive(path: Path, config: Config, labels: bool = False) -> tuple[Tensor, Any, Tensor | None]:
    return load_archive(path, config.key, labels=labels, layout=config.layout, value_range=config.value_range)


def load_held_out(path: Path, config: Config, shape: tuple[int, ...]) -> Tensor:
    """Other real images, read with the run's settings."""
    (height, width, channels), side = shape, shape[0] if shape[0] == shape[1] else None
    if path.is_dir():
        images = load_images(path, side, value_range=config.value_range)
    else:
        images = _from_archive(path, config)[0]
        images = fitted(images, side) if side else images
    if images.shape[1:3] != (height, width) or images.shape[3] > channels:
        raise ValueError(f"--held-out has images of shape {tuple(images.shape[1:])}; the run's are {shape}")
    return images.expand(-1, -1, -1, channels)


def _find_dataset(config: Config, earlier_side: int | None) -> Dataset:
    path = None if config.data is None else Path(config.data).expanduser()
    if path is not None and not path.exists():
        raise FileNotFoundError(f"--data {path} does not exist")
    if path is None and config.dataset == "images":
        raise ValueError("images needs --data: a folder of images, or a .npz or .npy file")
    if path is None and config.dataset == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        return _from_arrays(config, as_images(torch.tensor(digits.images / 16)), digits.target, None)
    if path is not None and (path.is_file() or (path / "train.npz").is_file()):
        return _from_arrays(config, *_from_archive(path, config, config.partition == "labels"))
    if config.dataset in TORCHVISION:
        marker = TORCHVISION[config.dataset][1]
        if path is None or (path / marker).is_dir():
            return _from_torchvision(config, path or DOWNLOADS, download=path is None)
        for inner in (path.resolve(), path.resolve().parent):
            if inner.name == marker:
                return _from_torchvision(config, inner.parent, download=False)
    if path is None:
        path = DOWNLOADS
        if not (path / CELEBA_FOLDERS[0]).is_dir():
            _open_torchvision("CelebA", path, True, split="all")
    if config.dataset == "celeba":
        path = next((path / folder for folder in CELEBA_FOLDERS if (path / folder).is_dir()), path)
    return _from_folder(config, path, earlier_side)


def _open_torchvision(name: str, root: Path, download: bool, **options: Any) -> Any:
    import torchvision

    try:
        return getattr(torchvision.datasets, name)(str(root), download=download, **options)
    except (OSError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:160]
        raise OSError(
            f"could not {'download' if download else 'read'} {name} ({cause}); "
            "supply the files with --data: a torchvision root, a .npz or .npy file, or a folder of images"
        ) from error


def _from_torchvision(config: Config, root: Path, download: bool) -> Dataset:
    name = TORCHVISION[config.dataset][0]
    train, test = (_open_torchvision(name, root, download, train=split) for split in (True, False))
    images, held_out = (as_images(torch.as_tensor(split.data)) for split in (train, test))
    return _from_arrays(config, images, torch.as_tensor(train.targets), held_out)


def _from_arrays(config: Config, images: Tensor, labels: Any, held_out: Tensor | None) -> Dataset:
    if not config.size and config.dataset != "celeba" and max(images.shape[1:3]) > LARGEST_SIDE:
        height, width = images.shape[1:3]
        raise ValueError(f"the images are {width}×{height}, past the limit of {LARGEST_SIDE}; give --size")
    if held_out is None:
        places, swapped = _hold_out_swaps(config, len(images))
        for rows in (images, labels):  # In place: a copy of CelebA would double its 2.5 GB.
            if rows is not None:
                first, second = places.numpy(), swapped.numpy()
                rows[first], rows[second] = rows[second], rows[first]
        images, held_out = images.tensor_split([len(images) - len(places)])
    images = images[: config.limit]
    names = None if labels is None else np.asarray(labels[: len(images)])
    return _labelled(config, images, held_out, names)


def _from_folder(config: Config, folder: Path, earlier_side: int | None) -> Dataset:
    files = without_run_pictures(folder, image_files(folder))
    places, swapped = _hold_out_swaps(config, len(files))
    for first, second in zip(places.tolist(), swapped.tolist(), strict=True):
        files[first], files[second] = files[second], files[first]
    available = len(files) - len(places)
    count = min(config.limit or available, available)
    chosen = [files[index * available // count] for index in range(count)]  # spread over all subfolders
    side = config.size or earlier_side or (FOLDER_SIDE if config.dataset == "celeba" else None)
    side = side or min(FOLDER_SIDE, typical_side(files))
    images, sources = load_pages(chosen + files[available:], side, value_range=config.value_range)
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
        raise ValueError("--partition labels needs labels: a `labels` array, or one subfolder for each class")
    classes, labels = np.unique(names, return_inverse=True)
    return Dataset(images, held_out, torch.from_numpy(labels), tuple(str(name) for name in classes))


def _scaled_by_torchvision(images: Tensor, side: int) -> Tensor:
    from torchvision.transforms.functional import center_crop, resize

    squares = center_crop(images.permute(0, 3, 1, 2), [min(images.shape[1:3])])
    return torch.cat([resize(part, [side]).permute(0, 2, 3, 1) for part in squares.split(256)]).contiguous()
