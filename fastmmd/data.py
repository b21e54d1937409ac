"""Arrays and folders of images, read as people save them. Images need Pillow."""

import pickle
import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ._inputs import as_tensor, check_finite

__all__ = ["as_images", "image_files", "load_array", "load_images"]

IMAGE_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


class _NoChoice(ValueError):
    """The archive is sound, but it is not clear which array is meant."""


def load_array(path: str | Path, key: str | None = None, *, prefer: str | None = None) -> Tensor:
    """The array in a `.npy`, `.npz` or `.pt` file. Nothing is unpickled but tensors and plain containers.

    An archive of several arrays needs `key`, unless it has one named `prefer`.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist" if not path.exists() else f"{path} is not a file")
    if suffix not in (".npy", ".npz", ".pt", ".pth"):
        raise ValueError(f"{path} is not a .npy, .npz or .pt file")
    try:
        if suffix in (".npy", ".npz"):
            content = np.load(path, mmap_mode="c", allow_pickle=False)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
        if isinstance(content, list | tuple):
            content = {str(index): item for index, item in enumerate(content)}
        if isinstance(content, dict):
            content = {str(name): item for name, item in content.items() if isinstance(item, Tensor)}
        if isinstance(content, dict | np.lib.npyio.NpzFile):
            content = content[_choose(path, list(content), key, prefer)]
    except _NoChoice:
        raise
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} is damaged, or holds Python objects other than tensors, which are unsafe to load"
        ) from error
    except (ValueError, LookupError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = str(error).split(". ")[0].partition("\n")[0]
        raise ValueError(
            f"cannot read {path} as an array of numbers: {cause or 'the file is cut short'}"
        ) from error
    return as_tensor(str(path), content).detach()


def _choose(path: Path, names: list[str], key: str | None, prefer: str | None) -> str:
    if key is None and (prefer in names or len(names) == 1):
        return prefer if prefer in names else names[0]
    if key in names:
        return key
    listed = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "") or "none"
    missing = "" if key is None else f"has no array {key!r}: it "
    raise _NoChoice(f"{path} {missing}holds {len(names)} arrays ({listed}); choose one with --key")


def as_images(
    array: Tensor, name: str = "images", *, layout: str | None = None, value_range: str | None = None
) -> Tensor:
    """An N×H×W, N×H×W×C or N×C×H×W array as uint8 N×H×W×C with 1 or 3 channels.

    `layout` ("nhwc", "nchw") and `value_range` ("unit" for 0 to 1, "signed" for −1 to 1, "byte" for 0 to 255)
    are read from the array unless given. If the array leaves them open, that is an error.
    """
    shape = tuple(array.shape)
    if array.ndim not in (3, 4) or array.numel() == 0:
        raise ValueError(f"{name} has shape {shape}, but images are N×H×W, N×H×W×C or N×C×H×W, and not empty")
    if array.ndim == 3:
        if layout is None and (shape[2] in (1, 3, 4)) and min(shape[:2]) > 4:
            raise ValueError(
                f"{name} has shape {shape}, which looks like one image; add a first axis, or give --layout"
            )
        array, layout = array.unsqueeze(3), "nhwc"
    fitting = [
        kind
        for kind, axis in (("nchw", 1), ("nhwc", 3))
        if array.shape[axis] in (1, 3, 4) and layout in (None, kind)
    ]
    if not fitting:
        raise ValueError(
            f"{name} has shape {shape}, with no axis of 1, 3 or 4 channels where {layout or 'one'} belongs"
        )
    if len(fitting) == 2:
        raise ValueError(
            f"{name} has shape {shape}, which may be channels-first or -last; give --layout nchw or nhwc"
        )
    array = array.permute(0, 2, 3, 1) if fitting == ["nchw"] else array
    if array.dtype == torch.uint8 and value_range in (None, "byte") and array.shape[3] != 4:
        return array
    low, high = {"unit": (0, 1), "signed": (-1, 1), "byte": (0, 255)}[
        value_range or _value_range(array, name)
    ]
    images = torch.empty((*array.shape[:3], min(3, array.shape[3])), dtype=torch.uint8)
    for source, target in zip(array.split(256), images.split(256), strict=True):
        check_finite(**{name: (unit := (source.float() - low) / (high - low))})
        if unit.shape[3] == 4:  # Transparent parts show white, as in image files.
            unit = 1 + (unit[..., :3] - 1) * unit[..., 3:]
        target.copy_(unit.mul_(255).round_().clamp_(0, 255))
    return images


def _value_range(array: Tensor, name: str) -> str:
    extremes = torch.stack([torch.stack(part.float().aminmax()) for part in array.split(256)])
    check_finite(**{name: extremes})
    low, high = extremes.min().item(), extremes.max().item()
    if low >= -0.01 and high <= 1.01 and array.dtype != torch.uint8:
        return "unit"
    if low >= -1.01 and high <= 1.01 and array.dtype != torch.uint8:
        return "signed"
    if low >= 0 and high <= 255 and (high > 32 or not array.is_floating_point()):
        return "byte"
    raise ValueError(
        f"{name} has values from {low:.4g} to {high:.4g}, which fit none of 0 to 1, -1 to 1 and 0 to 255; "
        "rescale them, or give --value-range unit, signed or byte"
    )


def image_files(folder: str | Path) -> list[Path]:
    """Every image below `folder`, sorted. Hidden files and folders are passed over."""
    folder, found, seen = Path(folder), [], set()
    pending = [folder]
    while pending:
        directory = pending.pop()
        if directory.resolve() in seen:  # links may form a loop
            continue
        seen.add(directory.resolve())
        for path in sorted(directory.iterdir()):
            if path.name.startswith(".") or path.name == "__MACOSX":
                continue
            if path.is_dir():
                pending.append(path)
            elif path.suffix.lower() in IMAGE_SUFFIXES:
                found.append(path)
    if not found:
        raise ValueError(f"{folder} holds no images; looked for {', '.join(sorted(IMAGE_SUFFIXES))}")
    return sorted(found)


def load_images(files: list[Path], size: int | None = None) -> Tensor:
    """Image files as uint8 N×H×W×C: upright, on white, with one channel if all are grey.

    `size` crops each to its central square and scales it; without it, all must have one size.
    """
    from PIL import Image, ImageOps
    from tqdm import tqdm

    images, coloured = np.empty(0, np.uint8), False
    for index, path in enumerate(tqdm(files, desc="reading images", leave=False, delay=1)):
        try:
            with Image.open(path) as opened:
                image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
                image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            pixels = np.asarray(
                image.convert("RGB") if size is None else ImageOps.fit(image.convert("RGB"), (size, size))
            )
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"cannot read the image {path}: {error}") from error
        if index == 0:
            images = np.empty((len(files), *pixels.shape), np.uint8)
        if pixels.shape != images.shape[1:]:
            height, width, _ = images[0].shape
            raise ValueError(
                f"{path} is {image.width}×{image.height} but {files[0].name} is {width}×{height}; "
                "give --size to bring them to one size"
            )
        images[index] = pixels
        coloured = coloured or bool((pixels != pixels[..., :1]).any())
    return torch.from_numpy(images if coloured else images[..., :1].copy())
