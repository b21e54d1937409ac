"""RKE and mode count of A and, against a reference set B, MMD² and RRKE."""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path

import torch

from .. import median_sigma, mmd2, rke, rrke
from ..kernels import Energy
from . import sets as reading
from .toolkit import named_kernel, printable

COLUMNS = {
    "sigma": "sigma",
    "mmd2": "MMD²",
    "mmd2_unbiased": "unbiased MMD²",
    "rke": "RKE",
    "mode_count": "mode count",
    "rrke": "RRKE",
}
Scores = dict[str, list[float | None]]  # for each bandwidth


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", type=Path, help=reading.SET_HELP)
    parser.add_argument("b", metavar="B", type=Path, nargs="?", help="the reference set")
    reading.add_arguments(parser)
    parser.add_argument("--unbiased", action="store_true", help="leave self-pairs out of MMD²")
    parser.add_argument(
        "--subsample",
        type=int,
        help="random rows of each set for RRKE, which is quicker but higher (default: all)",
    )


def _scores(sets: list[torch.Tensor], args: argparse.Namespace) -> tuple[Scores, list[str]]:
    """The scores that could be had, and why each of the others could not."""
    name = args.kernel or "gaussian"
    kernel = named_kernel(name, 1.0)
    has_widths = hasattr(kernel, "sigmas")
    if args.sigma and not has_widths:
        raise ValueError(f"--kernel {args.kernel} has no bandwidth, so leave out --sigma")
    sigmas = args.sigma or [median_sigma(sets[-1]).item() if has_widths else None]
    each, mixture = [named_kernel(name, sigma) for sigma in sigmas], named_kernel(name, sigmas)
    wanted: dict[str, Callable[[], torch.Tensor]] = {}
    if len(sets) == 1 or not isinstance(kernel, Energy):
        # Gaussians take one pass for all bandwidths.
        wanted["rke"] = lambda: (
            torch.stack([rke(sets[0], kernel=one) for one in each])
            if args.kernel
            else rke(sets[0], sigma=sigmas)  # type: ignore[arg-type]
        )
    if len(sets) == 2:
        discrepancy = functools.cache(
            lambda unbiased: mmd2(*sets, kernel=mixture, unbiased=unbiased, per_sigma=True)
        )
        wanted["mmd2"] = lambda: discrepancy(args.unbiased)
        if min(map(len, sets)) > 1:
            wanted["mmd2_unbiased"] = lambda: discrepancy(True)
        if "rke" in wanted:
            wanted["rrke"] = lambda: torch.stack(
                [rrke(*sets, kernel=one, subsample=args.subsample, seed=args.seed) for one in each]
            )
    scores, failures = {}, []
    for key, score in wanted.items():
        try:
            scores[key] = score()
        except (ValueError, MemoryError, torch.OutOfMemoryError) as error:
            failures.append(f"{COLUMNS[key]} is left out: {error}".replace("subsample=", "--subsample "))
        if key == "rke" and key in scores:
            scores["mode_count"] = scores[key].exp()
    if not scores:
        raise ValueError(failures[0].partition(": ")[2])
    return {"sigma": sigmas} | {key: values.tolist() for key, values in scores.items()}, failures


def run(args: argparse.Namespace) -> None:
    loaded = reading.load_sets([path for path in (args.a, args.b) if path], args)
    scores, failures = _scores([each.rows for each in loaded], args)
    _show(scores, reading.features_note(loaded), args)
    if failures:
        raise ValueError("; ".join(failures))


def _show(scores: Scores, features: str | None, args: argparse.Namespace) -> None:
    if args.json:
        report = {name: values if len(values) > 1 else values[0] for name, values in scores.items()}
        print(json.dumps(report | ({"features": features} if features else {})))
        return
    if features:
        print(f"features: {features}")
    if not args.sigma and scores["sigma"][0]:
        print(
            f"sigma is the median distance in {printable(args.b or args.a)}; "
            "a smaller --sigma tells finer modes apart"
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
