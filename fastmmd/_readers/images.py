"""Folders of image files, through Pillow."""

import contextlib
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from .pixels import range_of, to_bytes

# Those that Pillow cannot read are here too, so that they stop a command and are not passed over.
IMAGE_SUFFIXES = {
    ".apng", ".avif", ".bmp", ".gif", ".jfif", ".jp2", ".j2k", ".jpe", ".jpeg", ".jpg", ".pbm", ".pcx",
    ".pfm", ".pgm", ".png", ".pnm", ".ppm", ".qoi", ".tga", ".tif", ".tiff", ".webp",
    ".dcm", ".exr", ".heic", ".heif", ".jxl",
}  # fmt: skip
SUBFILE_TYPE = 254  # The lowest bit of this TIFF tag marks a thumbnail.


def image_files(folder: str | Path) -> list[Path]:
    """Every image below a folder. Hidden files and folders are passed over.

    Args:
        folder: Where to look, at any depth.

    Returns:
        The paths, sorted.

    Raises:
        OSError, ValueError: If the folder cannot be read, or holds no image.

    Example:
        >>> from PIL import Image
        >>> Image.new("RGB", (8, 8)).save("cat.png")
        >>> [path.name for path in fastmmd.data.image_files(".")]
        ['cat.png']
    """
    folder, files, seen = Path(folder), [], set()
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
                files.append(path)
    if not files:
        raise ValueError(f"{folder} holds no images, such as PNG, JPEG, TIFF or WebP files")
    return sorted(files)


def load_images(
    files: Sequence[str | Path] | str | Path, size: int | None = None, *, value_range: str | None = None
) -> Tensor:
    """Every page of some image files as one array: upright, on white, and one channel if all are grey.

    Args:
        files: Paths, or one file or folder.
        size: Crop each to its central square, and scale it to this side. Without it, all must have one size.
        value_range: As in `as_images`, for files with more than 8 bits.

    Returns:
        uint8 N×H×W×C images.

    Raises:
        ValueError: For a file that cannot be decoded, or sizes that differ.

    Example:
        >>> from PIL import Image
        >>> Image.new("RGB", (12, 8), "red").save("cat.png")
        >>> fastmmd.data.load_images("cat.png", 4).shape
        torch.Size([1, 4, 4, 3])
    """
    if isinstance(files, str | Path):
        files = image_files(files) if Path(files).is_dir() else [files]
    return load_pages(files, size, value_range=value_range)[0]


def load_pages(
    files: Sequence[str | Path], size: int | None = None, *, value_range: str | None = None
) -> tuple[Tensor, list[int]]:
    """`load_images`, with the file that each image came from, as a file may have several pages.

    Args:
        files: Paths.
        size, value_range: See `load_images`.

    Returns:
        The images, and for each its file's place in `files`.

    Example:
        >>> from PIL import Image
        >>> Image.new("L", (8, 8), 99).save("two.tiff", save_all=True, append_images=[Image.new("L", (8, 8))])
        >>> fastmmd.data.load_pages(["two.tiff"])[1]
        [0, 0]
    """
    from PIL import Image, ImageOps

    paths = [Path(file) for file in files]
    images, coloured = np.empty(0, np.uint8), False
    sources: list[int] = []
    deep_ranges: dict[str, str] = {}
    for index, path in enumerate(tqdm(paths, desc="reading images", leave=False, delay=1)):
        for image, depth in _pages(path):
            if depth and depth not in deep_ranges:
                deep_ranges[depth] = _deep_range(paths[index:], depth, value_range)
            if depth in ("I", "F"):  # `convert` would clip these
                values = torch.from_numpy(np.array(image, np.float32)[..., None])
                image = Image.fromarray(to_bytes(values, deep_ranges[depth], str(path))[..., 0].numpy())
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            pixels = np.asarray(
                image.convert("RGB") if size is None else ImageOps.fit(image.convert("RGB"), (size, size))
            )
            if not sources:
                images = np.empty((len(files), *pixels.shape), np.uint8)
            if pixels.shape != images.shape[1:]:
                height, width, _ = images[0].shape
                raise ValueError(
                    f"{path} is {image.width}×{image.height} but {paths[0].name} is {width}×{height}; "
                    "give --size to bring them to one size"
                )
            if len(sources) == len(images):
                images = np.concatenate([images, np.empty_like(images[: 1 + len(images) // 2])])
            images[len(sources)] = pixels
            sources.append(index)
            coloured = coloured or bool((pixels != pixels[..., :1]).any())
    stacked = torch.from_numpy(images[: len(sources)] if coloured else images[: len(sources), ..., :1].copy())
    if stacked.max() == 1:
        stacked = to_bytes(
            stacked, value_range or range_of(0, 1, torch.uint8, f"the set with {files[0]}"), "images"
        )
    return stacked, sources


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from PIL import Image

    try:
        with Image.open(path) as opened:
            yield opened
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from error


def _pages(path: Path) -> list[tuple[Any, str]]:
    """Its upright pictures, with their depths: "" for 8 bits, "I", "F", or "colour" for 16-bit RGB."""
    from PIL import ImageOps, ImageSequence

    pages: list[tuple[Any, str]] = []
    with _opened(path) as opened:
        # A camera's JPEG may carry previews as further frames.
        for page in [opened] if opened.format == "MPO" else ImageSequence.Iterator(opened):
            if not (pages and getattr(page, "tag_v2", {}).get(SUBFILE_TYPE, 0) & 1):
                deep_colour = ";16" in str(getattr(page, "tile", "")) and page.format != "BMP"
                depth = page.mode[0] if page.mode[0] in "IF" else "colour" * deep_colour
                pages.append((ImageOps.exif_transpose(page), depth))
    return pages


def _deep_range(files: list[Path], depth: str, given: str | None) -> str:
    """One range for all the files of a depth, as one dark picture says nothing about it."""
    if given and (depth != "colour" or given == "16bit"):
        return given
    ends = []
    for path in files:
        for values in (np.asarray(page) for page, page_depth in _pages(path) if page_depth == depth):
            values = values[..., :3] if depth == "colour" else values
            ends += [float(values.min()), float(values.max())]
    name = f"the set with {files[0]}"
    if depth != "colour":
        return range_of(np.min(ends), np.max(ends), torch.float32 if depth == "F" else torch.uint16, name)
    if max(ends) < 64:
        raise ValueError(
            f"{name} has 16-bit colour files that use only their low bits, which Pillow drops; "
            "save them with 8 bits, or give --value-range 16bit if they are truly this dark"
        )
    return "16bit"


def sizes(files: list[Path]) -> Iterator[tuple[int, int]]:
    for path in files:
        with _opened(path) as opened:
            yield opened.size


def typical_side(files: Sequence[str | Path]) -> int:
    """A `size` that suits some image files.

    Args:
        files: Paths. A few hundred of them, evenly spread, are opened.

    Returns:
        The median of their shorter sides.

    Example:
        >>> from PIL import Image
        >>> Image.new("RGB", (12, 8)).save("cat.png")
        >>> fastmmd.data.typical_side(["cat.png"])
        8
    """
    return statistics.median_high(map(min, sizes([Path(file) for file in files[:: 1 + len(files) // 256]])))


def fitted(images: Tensor, size: int) -> Tensor:
    """An array of images, cropped and scaled exactly as files are."""
    from PIL import Image, ImageOps

    if images.shape[1:3] == (size, size):
        return images
    each = [
        np.asarray(ImageOps.fit(Image.fromarray(image.squeeze(2).numpy()), (size, size))) for image in images
    ]
    return torch.from_numpy(np.stack(each)).view(len(images), size, size, -1)
