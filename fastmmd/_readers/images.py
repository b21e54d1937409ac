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

from .pixels import RANGES, range_of, to_bytes

# Those that Pillow cannot read are here too, so that they stop a command and are not passed over.
IMAGE_SUFFIXES = {
    ".apng", ".avif", ".bmp", ".gif", ".jfif", ".jp2", ".j2k", ".jpe", ".jpeg", ".jpg", ".pbm", ".pcx",
    ".pfm", ".pgm", ".png", ".pnm", ".ppm", ".qoi", ".tga", ".tif", ".tiff", ".webp",
    ".dcm", ".exr", ".heic", ".heif", ".jxl",
}  # fmt: skip
SUBFILE_TYPE = 254  # The lowest bit of this TIFF tag marks a thumbnail.
MOST_PIXELS = 1 << 28  # of all pages of one file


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
    paths = [Path(file) for file in files]
    images, coloured = np.empty(0, np.uint8), False
    sources: list[int] = []
    for place, image in tqdm(
        each_page(paths, value_range), "reading images", len(paths), leave=False, delay=1
    ):
        pixels = np.asarray(square_of(image, size))
        if not sources:
            images = np.empty((len(files), *pixels.shape), np.uint8)
        if pixels.shape != images.shape[1:]:
            height, width, _ = images[0].shape
            raise ValueError(
                f"{paths[place]} is {image.width}×{image.height} but {paths[0].name} is {width}×{height}; "
                "give --size to bring them to one size"
            )
        if len(sources) == len(images):
            images = np.concatenate([images, np.empty_like(images[: 1 + len(images) // 2])])
        images[len(sources)] = pixels
        sources.append(place)
        coloured = coloured or bool((pixels != pixels[..., :1]).any())
    images = images[: len(sources)]
    return torch.from_numpy(images if coloured else images[..., :1].copy()), sources


def each_page(files: Sequence[Path], value_range: str | None) -> Iterator[tuple[int, Any]]:
    """Upright RGB pictures on white, one file at a time, each with its file's place."""
    if not _holds_only_flags(files, value_range):
        return _decoded(files, value_range)
    white = RANGES[value_range or range_of(0, 1, torch.uint8, f"the set with {files[0]}")]
    levels = [round(255 * (level - white[0]) / (white[1] - white[0])) for level in (0, 1)]
    return ((place, page.point((levels + [255] * 254) * 3)) for place, page in _decoded(files, value_range))


def _holds_only_flags(files: Sequence[Path], value_range: str | None) -> bool:
    """Whether the brightest value is 1. For most sets, the first picture says no."""
    brightest = 0
    for _, page in _decoded(files, value_range):
        if (brightest := max(brightest, *(high for _, high in page.getextrema()))) > 1:
            break
    return brightest == 1


def _decoded(files: Sequence[Path], value_range: str | None) -> Iterator[tuple[int, Any]]:
    from PIL import Image

    deep_ranges: dict[str, str] = {}
    for place, path in enumerate(files):
        for image, depth in _pages(path):
            if depth and depth not in deep_ranges:
                deep_ranges[depth] = _deep_range(files[place:], depth, value_range)
            if depth in ("I", "F"):  # `convert` would clip these
                values = torch.from_numpy(np.array(image, np.float32)[..., None])
                image = Image.fromarray(to_bytes(values, deep_ranges[depth], str(path))[..., 0].numpy())
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            yield place, image.convert("RGB")


def thumbnail(file: Path, page: int, side: int) -> Tensor:
    """A whole picture on a white square, on its own scale of brightness."""
    from PIL import ImageOps

    picture, depth = _pages(file)[page]
    if depth in ("I", "F"):
        picture = picture.convert("F").point(lambda value: value * 255 / (picture.getextrema()[1] or 1))
    return torch.from_numpy(np.array(ImageOps.pad(picture.convert("RGB"), (side, side), color="white")))


def square_of(picture: Any, size: int | None) -> Any:
    """Its central square at this side; without a `size`, all of it."""
    from PIL import ImageOps

    return picture if size is None else ImageOps.fit(picture, (size, size))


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
        if getattr(opened, "n_frames", 1) * opened.width * opened.height > MOST_PIXELS:
            raise ValueError(f"its pages hold over {MOST_PIXELS:,} pixels, which is the limit for a file")
        # A camera's JPEG may carry previews as further frames.
        for page in [opened] if opened.format == "MPO" else ImageSequence.Iterator(opened):
            if not (pages and getattr(page, "tag_v2", {}).get(SUBFILE_TYPE, 0) & 1):
                deep_colour = ";16" in str(getattr(page, "tile", "")) and page.format != "BMP"
                depth = page.mode[0] if page.mode[0] in "IF" else "colour" * deep_colour
                pages.append((ImageOps.exif_transpose(page), depth))
    return pages


def _deep_range(files: Sequence[Path], depth: str, given: str | None) -> str:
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
    """An array of images, cropped and scaled exactly as `load_images` does with files.

    Args:
        images: uint8 N×H×W×C images.
        size: The side of the result.

    Returns:
        Their central squares, as uint8 N×size×size×C images.

    Example:
        >>> fastmmd.data.fitted(torch.zeros(2, 8, 12, 3, dtype=torch.uint8), 4).shape
        torch.Size([2, 4, 4, 3])
    """
    from PIL import Image

    if images.shape[1:3] == (size, size):
        return images
    squares = images.new_empty(len(images), size, size, images.shape[3])
    for image, square in zip(images, squares.numpy(), strict=True):
        square.flat = np.asarray(square_of(Image.fromarray(image.squeeze(2).numpy()), size))
    return squares
