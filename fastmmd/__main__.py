"""`python -m fastmmd score A [B]`."""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import data, median_sigma, mmd2, rke, rrke
from ._inputs import check_finite
from ._statistics.diversity import SPECTRUM_ENTRIES
from .features import Extractor

COLUMNS = {"sigma": "sigma", "mmd2": "MMD²", "rke": "RKE", "mode_count": "mode count", "rrke": "RRKE"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m fastmmd")
    summary = "RKE and mode count of A and, against a reference set B, MMD² and RRKE"
    score = parser.add_subparsers(dest="command", required=True).add_parser(
        "score", help=summary, description=summary
    )
    score.add_argument("a", metavar="A", type=Path, help="a .npy, .npz or .pt file, or a folder of images")
    score.add_argument("b", metavar="B", type=Path, nargs="?", help="the reference set")
    score.add_argument("--sigma", type=float, nargs="+", help="default: the reference set's median distance")
    score.add_argument(
        "--features", help="pixels, dinov2, inception or a DINOv2 folder; without it, arrays are features"
    )
    score.add_argument("--model", help="the name or folder of the DINOv2 model")
    score.add_argument(
        "--key", nargs="+", default=[None], help="the array to take from an archive: one name, or one each"
    )
    score.add_argument("--size", type=int, help="crop and scale the images in folders to this side")
    score.add_argument(
        "--layout", choices=["nhwc", "nchw"], help="of image arrays, where the shape leaves it open"
    )
    score.add_argument(
        "--value-range", choices=["unit", "signed", "byte"], help="of image arrays: 0..1, -1..1, 0..255"
    )
    score.add_argument("--unbiased", action="store_true", help="leave self-pairs out of MMD²")
    score.add_argument(
        "--subsample", type=int, help="rows of each set for RRKE, which takes up to 16,384 × 16,384"
    )
    score.add_argument("--seed", type=int, default=0, help="for --subsample")
    score.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    score.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _load_sets(args: argparse.Namespace) -> list[Tensor]:
    paths = [path for path in (args.a, args.b) if path is not None]
    extractor = Extractor(args.features or "pixels", model=args.model, device=args.device)
    size = args.size or {"dinov2": 224, "inception": 299}.get(extractor.name)
    with_images = args.features is not None or any(path.is_dir() for path in paths)
    sets = []
    for path, key in zip(paths, (args.key[0], args.key[-1]), strict=False):
        rows = data.load_images(data.image_files(path), size) if path.is_dir() else data.load_array(path, key)
        if rows.ndim == 0 or rows.numel() == 0:
            raise ValueError(f"{path} has shape {tuple(rows.shape)}; it needs at least one row")
        if with_images and rows.ndim > 2:  # Flat arrays are features already.
            layout, value_range = ("nhwc", "byte") if path.is_dir() else (args.layout, args.value_range)
            rows = data.as_images(rows, str(path), layout=layout, value_range=value_range)
        elif rows.is_floating_point():
            rows = rows if rows.dtype == torch.float64 else rows.float()
            check_finite(**{str(path): rows})
        sets.append(rows)
    counts = [min(len(rows), args.subsample or len(rows)) for rows in sets]
    if len(sets) == 2 and math.prod(counts) > SPECTRUM_ENTRIES:
        raise ValueError(
            f"RRKE of {counts[0]:,} against {counts[1]:,} rows is past the limit of 16,384 × 16,384; "
            "give --subsample N (and --seed) to take it on random subsets"
        )
    if with_images:
        channels = max((rows.shape[3] for rows in sets if rows.ndim == 4), default=1)
        sets = [extractor(rows.expand(-1, -1, -1, channels)) if rows.ndim == 4 else rows for rows in sets]
    widths = [rows[0].numel() for rows in sets]
    if widths[0] != widths[-1]:
        raise ValueError(
            f"{paths[0]} has {widths[0]} features but {paths[1]} has {widths[1]}; they must match"
        )
    return [rows.to(args.device) for rows in sets]


def _scores(args: argparse.Namespace) -> dict[str, list[float]]:
    sets = _load_sets(args)
    sigmas = args.sigma or [median_sigma(sets[-1]).item()]
    entropies = rke(sets[0], sigma=sigmas)
    scores: dict[str, Any] = {"rke": entropies, "mode_count": entropies.exp()}
    if len(sets) == 2:
        scores["mmd2"] = mmd2(sets[0], sets[1], sigmas=sigmas, unbiased=args.unbiased, per_sigma=True)
        scores["rrke"] = rrke(sets[0], sets[1], sigma=sigmas, subsample=args.subsample, seed=args.seed)
    return {"sigma": sigmas} | {name: values.tolist() for name, values in scores.items()}


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        torch.empty(0, device=args.device)
    except (RuntimeError, AssertionError):
        sys.exit(f"error: --device {args.device} is not available here")
    try:
        scores = _scores(args)
    except ModuleNotFoundError as error:
        sys.exit(
            f"error: images need {error.name}; install the eval extra: "
            'pip install ".[eval]" in the fastmmd checkout'
        )
    except (ValueError, TypeError, OSError) as error:
        sys.exit(f"error: {error}")
    if args.json:
        print(json.dumps({name: values if len(values) > 1 else values[0] for name, values in scores.items()}))
        return
    if not args.sigma:
        print(
            f"sigma is the median distance in {args.b or args.a}; a smaller --sigma tells finer modes apart"
        )
    names = [name for name in COLUMNS if name in scores]
    print("".join(f"{COLUMNS[name]:>14}" for name in names))
    for row in zip(*(scores[name] for name in names), strict=True):
        print("".join(f"{value:>14.6g}" for value in row))


if __name__ == "__main__":
    main()
