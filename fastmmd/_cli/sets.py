"""The sets that a command compares, from arrays and folders of images."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._inputs import check_finite
from .._readers import images, pixels
from .._readers.arrays import load_array
from .._readers.saved_features import Origin, holds_statistics, load_features
from ..features import NAMES, Extractor
from .toolkit import KERNEL_HELP, check_fits_memory, printable

SET_HELP = "a .npy, .npz, .pt or .safetensors file, saved features, or a folder of images"
THUMBNAIL_SIDE = 96
AS_THEY_ARE = (
    "give --features pixels to read both as images, or --features none to compare the numbers as they are"
)


class Loaded(NamedTuple):
    rows: Tensor
    origin: Origin | None = None  # unless the rows are the file's own numbers
    logits: Tensor | None = None
    pictures: Tensor | None = None
    files: list[Path] | None = None  # behind each row

    @property
    def has_pictures(self) -> bool:
        return self.pictures is not None or self.files is not None

    def thumbnails(self, rows: Sequence[int]) -> Tensor:
        """For a plot. Of a file with several pages, each row's own."""
        if self.pictures is not None:
            return self.pictures[list(rows)]
        assert self.files is not None
        pages = [(self.files[row], row - self.files.index(self.files[row])) for row in rows]
        return torch.stack([images.thumbnail(file, page, THUMBNAIL_SIDE) for file, page in pages])


def features_note(sets: Sequence[Loaded]) -> str | None:
    """What made the rows, for every output to name."""
    return next((printable(loaded.origin, 500) for loaded in sets if loaded.origin), None)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_reading_arguments(parser)
    parser.add_argument(
        "--sigma", type=float, nargs="+", help="bandwidths (default: from the median distance)"
    )
    parser.add_argument("--kernel", help=KERNEL_HELP)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--features",
        help="for images: pixels, dinov2, dinov2-large, inception or a model's folder; text compares "
        "sentences by meaning; without it, or with none, arrays are features",
    )
    parser.add_argument(
        "--model",
        help="the name or folder of an image encoder of transformers or timm, or of a sentence model",
    )
    parser.add_argument(
        "--key", nargs="+", default=[None], help="the array to take from an archive: one name, or one each"
    )
    parser.add_argument("--size", type=int, help="crop and scale the images to this side")
    parser.add_argument(
        "--layout",
        type=_listed(pixels.LAYOUTS),
        help="nhwc or nchw, where a shape leaves it open; or one for each set, with commas",
    )
    parser.add_argument(
        "--value-range",
        type=_listed(pixels.RANGES),
        help="unit (0..1), signed (-1..1), byte, or 10bit to 16bit; or one for each set, with commas",
    )


def _listed(allowed: Any) -> Any:
    def choices(text: str) -> list[str]:
        if not set(text.split(",")) <= set(allowed):
            raise argparse.ArgumentTypeError(f"choose from {', '.join(allowed)}")
        return text.split(",")

    return choices


def _for_each(flag: str, given: list[Any] | None, count: int) -> list[Any]:
    if given and len(given) not in (1, count) and count > 1:
        raise ValueError(f"{flag} has {len(given)} values for {count} sets; give one, or one each")
    return ((given or [None]) * count)[:count]


def check_plot_path(path: Path | None) -> None:
    if path and not path.parent.is_dir():
        raise FileNotFoundError(f"the folder of --plot {path} does not exist")


def load_sets(paths: list[Path], args: argparse.Namespace, default: str = "pixels") -> list[Loaded]:
    """Images take the `default` features. If those are a network's, so do colour pictures of bytes."""
    keys = _for_each("--key", args.key, len(paths))
    saved = [None if path.is_dir() else load_features(path) for path in paths]
    arrays = [
        None if path.is_dir() else features.rows if features else _array(path, key)
        for path, key, features in zip(paths, keys, saved, strict=True)
    ]
    origin = next((features.origin for features in saved if features), None)
    as_pictures = args.features not in (None, "none") or any(array is None for array in arrays)
    if args.features is None:
        as_pictures |= bool(origin or args.model or args.layout or args.value_range or args.size)
        as_pictures |= default != "pixels" and any(map(_is_colour_bytes, arrays))
    if as_pictures:
        size = args.size or (origin.size if origin else None)
        sets = _features_of(paths, arrays, args, _extractor(args, origin, default), size)
    else:
        sets = [Loaded(array) for array in arrays if array is not None]
    sets = [
        Loaded(features.rows, features.origin, features.logits) if features else loaded
        for loaded, features in zip(sets, saved, strict=True)
    ]
    _check_one_kind(paths, sets, args)
    for path, loaded in zip(paths, sets, strict=True):
        if loaded.rows.is_floating_point():
            check_finite(**{str(path): loaded.rows})
        if (width := loaded.rows[0].numel()) != sets[0].rows[0].numel():
            advice = "give --size to bring images to one size" if as_pictures else "they must match"
            raise ValueError(
                f"{paths[0]} has {sets[0].rows[0].numel()} features but {path} has {width}; {advice}"
            )
        if args.features is None and not as_pictures:
            _check_conventions(paths[0], sets[0].rows, path, loaded.rows)
    return [loaded._replace(rows=loaded.rows.to(args.device)) for loaded in sets]


def _is_colour_bytes(array: Tensor | None) -> bool:
    if array is None or array.dtype != torch.uint8:
        return False
    return any(array.shape[pixels.LAYOUTS[layout]] > 1 for layout in pixels.fitting_layouts(array))


def _extractor(args: argparse.Namespace, origin: Origin | None, default: str) -> Extractor:
    """That of the flags; without them, that of the saved features, or the default."""
    if args.features in ("pixels", "none") and args.model:
        raise ValueError(f"--features {args.features} runs no network, so leave out --model")
    name, model = (origin.features, origin.model) if origin else (default, None)
    if args.features or args.model:
        alone = args.model and ("/" in args.model or Path(args.model).is_dir())
        name, model = args.features or (args.model if alone else "dinov2"), args.model
    return Extractor("pixels" if name == "none" else name, model=model, device=args.device)


def _check_one_kind(paths: list[Path], sets: list[Loaded], args: argparse.Namespace) -> None:
    made = [(path, loaded.origin) for path, loaded in zip(paths, sets, strict=True) if loaded.origin]
    for path, origin in made:
        if not origin.matches(made[0][1]):
            raise ValueError(
                f"{made[0][0]} has the features of {printable(made[0][1])}, but {path} those of "
                f"{printable(origin)}; make both alike"
            )
        if args.features in NAMES and args.features != origin.features and origin.features in NAMES:
            raise ValueError(
                f"{path} holds features of {origin.features}, so leave out --features {args.features}"
            )


def _array(path: Path, key: str | None) -> Tensor:
    if key is None and holds_statistics(path):
        raise ValueError(f"{path} holds a mean and a covariance, which serve only as the reference of rank")
    rows = load_array(path, key)
    if rows.ndim == 0 or rows.numel() == 0:
        raise ValueError(f"{path} has shape {tuple(rows.shape)}; it needs at least one row")
    check_fits_memory(str(path), rows.nbytes + 4 * rows.numel())
    return rows


def _features_of(
    paths: list[Path],
    arrays: list[Tensor | None],
    args: argparse.Namespace,
    extractor: Extractor,
    size: int | None,
) -> list[Loaded]:
    """Files and arrays get the same treatment, so that the same pictures give the same rows."""
    sets, shared = [], len(args.value_range or ()) == 1
    options = (
        _for_each("--layout", args.layout, len(paths)),
        _for_each("--value-range", args.value_range, len(paths)),
    )
    floats = [array for array in arrays if array is not None and array.ndim > 2 and array.is_floating_point()]
    if (
        shared
        and args.value_range == ["signed"]
        and len({bool(a.min() < -pixels.OVERSHOOT) for a in floats if a.max() < 2}) > 1
    ):
        raise ValueError(
            "only some of the sets have negative values; give one range each, as in --value-range signed,unit"
        )
    for path, array, layout, value_range in zip(paths, arrays, *options, strict=True):
        if array is None and extractor.name == "pixels":
            files = images.image_files(path)
            pictures, places = images.load_pages(files, size, value_range=value_range)
            sets.append(Loaded(pictures, pictures=pictures, files=[files[place] for place in places]))
        elif array is None:
            files = images.image_files(path)
            rows, logits, origin, places = extractor.extract(files, size=size, value_range=value_range)
            sets.append(Loaded(rows, origin, logits, files=[files[place] for place in places]))
        elif array.ndim <= 2:  # Flat arrays are features already.
            sets.append(Loaded(array))
        else:
            # One value for several sets settles those that leave it open, and does not overrule the others.
            if len(paths) > 1 and len(args.layout or ()) == 1 and len(pixels.fitting_layouts(array)) == 1:
                layout = None
            if len(paths) > 1 and shared and _plainly_other(array, value_range, str(path)):
                value_range = None
            pictures = pixels.as_images(array, str(path), layout=layout, value_range=value_range)
            sets.append(Loaded(pictures, pictures=pictures))
    # Grey pictures beside coloured ones get three channels too.
    channels = max((loaded.pictures.shape[3] for loaded in sets if loaded.pictures is not None), default=1)
    for index, loaded in enumerate(sets):
        if loaded.pictures is not None:
            rows, logits, origin, _ = extractor.extract(
                loaded.pictures.expand(-1, -1, -1, channels), size=size
            )
            if extractor.name == "pixels":  # They keep their shape, by which a mirrored copy is known.
                rows = rows.unflatten(1, (*((size, size) if size else loaded.pictures.shape[1:3]), channels))
            sets[index] = loaded._replace(rows=rows, origin=origin, logits=logits)
    return sets


def _evident_range(array: Tensor) -> str | None:
    try:
        return pixels.range_of(*pixels.extremes(array, "array"), array.dtype, "array")
    except ValueError:
        return None


def _plainly_other(array: Tensor, given: str, name: str) -> bool:
    low, high = pixels.extremes(array, name)
    too_dark = high < pixels.RANGES[given][1] / 200
    return (too_dark or not pixels.fits(given, low, high)) and _evident_range(array) is not None


def _check_conventions(first_path: Path, first: Tensor, path: Path, rows: Tensor) -> None:
    shapes = [tuple(side for side in array.shape[1:] if side > 1) for array in (first, rows)]
    if shapes[0] != shapes[1] and min(map(len, shapes)) > 1:
        raise ValueError(
            f"{first_path} has shape {tuple(first.shape)} but {path} has {tuple(rows.shape)}; {AS_THEY_ARE}"
        )
    pictures = all(array.ndim == 3 or pixels.fitting_layouts(array) for array in (first, rows))
    if pictures or torch.uint8 in (first.dtype, rows.dtype):
        ranges = [_evident_range(array) for array in (first, rows)]
        if None not in ranges and ranges[0] != ranges[1]:
            shown = ["{}..{}".format(*pixels.RANGES[name]) for name in ranges if name]
            advice = (
                AS_THEY_ARE
                if pictures
                else "rescale one, or give --features none to compare the numbers as they are"
            )
            raise ValueError(
                f"{first_path} seems to hold pixels in {shown[0]} but {path} in {shown[1]}; {advice}"
            )
