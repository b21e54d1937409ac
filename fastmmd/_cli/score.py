"""RKE and mode count of A and, against a reference set B, MMD² and RRKE."""

import argparse
import json
import math
from pathlib import Path

import torch

from .. import median_sigma, mmd2, rke, rrke
from .._scoring.diversity import SPECTRUM_ENTRIES
from ..kernels import Energy
from . import sets as reading
from .toolkit import named_kernel

COLUMNS = {
    "sigma": "sigma",
    "mmd2": "MMD²",
    "mmd2_unbiased": "unbiased MMD²",
    "rke": "RKE",
    "mode_count": "mode count",
    "rrke": "RRKE",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", type=Path, help=reading.SET_HELP)
    parser.add_argument("b", metavar="B", type=Path, nargs="?", help="the reference set")
    reading.add_arguments(parser)
    parser.add_argument("--unbiased", action="store_true", help="leave self-pairs out of MMD²")
    parser.add_argument(
        "--subsample", type=int, help="rows of each set for RRKE, which takes up to 16,384 × 16,384"
    )


def _scores(sets: list[torch.Tensor], args: argparse.Namespace) -> dict[str, list[float | None]]:
    kernel = named_kernel(args.kernel or "gaussian", 1.0)
    counts = [min(len(rows), args.subsample or len(rows)) for rows in sets]
    if len(sets) == 2 and math.prod(counts) > SPECTRUM_ENTRIES and not isinstance(kernel, Energy):
        raise ValueError(
            f"RRKE of {counts[0]:,} against {counts[1]:,} rows is past the limit of 16,384 × 16,384; "
            "give --subsample N (and --seed) to take it on random subsets"
        )
    has_widths = hasattr(kernel, "sigmas")
    if args.sigma and not has_widths:
        raise ValueError(f"--kernel {args.kernel} has no bandwidth, so leave out --sigma")
    sigmas = args.sigma or [median_sigma(sets[-1]).item() if has_widths else None]
    each = [named_kernel(args.kernel or "gaussian", sigma) for sigma in sigmas]
    scores: dict[str, torch.Tensor] = {}
    if len(sets) == 1 or not isinstance(kernel, Energy):
        if args.kernel:
            entropies = torch.stack([rke(sets[0], kernel=one) for one in each])
        else:  # one pass for all bandwidths
            entropies = rke(sets[0], sigma=sigmas)  # type: ignore[arg-type]
        scores |= {"rke": entropies, "mode_count": entropies.exp()}
    if len(sets) == 2:
        mixture = named_kernel(args.kernel or "gaussian", sigmas)
        scores["mmd2"] = mmd2(*sets, kernel=mixture, unbiased=args.unbiased, per_sigma=True)
        if min(map(len, sets)) > 1:
            scores["mmd2_unbiased"] = (
                scores["mmd2"]
                if args.unbiased
                else mmd2(*sets, kernel=mixture, unbiased=True, per_sigma=True)
            )
        if "rke" in scores:
            scores["rrke"] = torch.stack(
                [rrke(*sets, kernel=one, subsample=args.subsample, seed=args.seed) for one in each]
            )
    return {"sigma": sigmas} | {name: values.tolist() for name, values in scores.items()}


def run(args: argparse.Namespace) -> None:
    loaded = reading.load_sets([path for path in (args.a, args.b) if path], args)
    scores, features = _scores([each.rows for each in loaded], args), reading.features_note(loaded)
    if args.json:
        report = {name: values if len(values) > 1 else values[0] for name, values in scores.items()}
        print(json.dumps(report | ({"features": features} if features else {})))
        return
    if features:
        print(f"features: {features}")
    if not args.sigma and scores["sigma"][0]:
        print(
            f"sigma is the median distance in {args.b or args.a}; a smaller --sigma tells finer modes apart"
        )
    if "mmd2_unbiased" in scores:
        print(
            "to compare sets of different sizes, use the unbiased MMD²: the biased one is "
            "larger for fewer rows"
        )
    names = [name for name in COLUMNS if name in scores and scores[name][0] is not None]
    print("".join(f"{COLUMNS[name]:>14}" for name in names))
    for row in zip(*(scores[name] for name in names), strict=True):
        print("".join(f"{value:>14.6g}" for value in row))
