"""How often the 95% interval of `mmd_estimate` and `kid` covers the truth."""

import argparse
import math
from collections.abc import Callable, Iterator
from functools import partial

import torch

import fastmmd

from ..report import table
from .common import arguments, write_report

FEATURES = 8
SKEWED: dict[str, Callable[[int], torch.Tensor]] = {
    "flags set in 4%": lambda rows: (torch.rand(rows, FEATURES) < 0.04).float(),
    "lognormal": lambda rows: torch.randn(rows, FEATURES).exp(),
}


def gaussian_mmd2(shift: float, sigma: float) -> float:
    """Between unit Gaussians that are `shift` apart in every coordinate."""
    spread = sigma**2 + 2
    return 2 * (sigma**2 / spread) ** (FEATURES / 2) * (1 - math.exp(-FEATURES * shift**2 / (2 * spread)))


def gaussian_kid(shift: float) -> float:
    """The cubic kernel compares the first three moments."""
    square = FEATURES * shift**2
    return (
        3 * square / FEATURES
        + 3 * square**2 / FEATURES**2
        + (square**3 + 6 * square**2 + 3 * (FEATURES + 2) * square) / FEATURES**3
    )


def coverage(
    estimate: Callable[..., fastmmd.Estimate], rows: int, shift: float, truth: float, trials: int
) -> str:
    estimates = (
        estimate(torch.randn(rows, FEATURES), torch.randn(rows, FEATURES) + shift) for _ in range(trials)
    )
    return f"{sum(abs(value - truth) <= 1.96 * error for value, error in estimates) / trials:.1%}"


def null_coverage(draw: Callable[[int], torch.Tensor], rows: int, trials: int) -> str:
    estimates = (fastmmd.kid(draw(rows), draw(300)) for _ in range(trials))
    return f"{sum(abs(value) <= 1.96 * error for value, error in estimates) / trials:.0%}"


def sections(args: argparse.Namespace) -> Iterator[str]:
    gaussian = partial(fastmmd.mmd_estimate, sigmas=3.0)
    shifts = (0.0, 0.1, 0.25, 0.5)
    estimates = [(f"`mmd_estimate`, {rows:,} rows", gaussian, rows) for rows in args.rows]
    estimates += [
        (
            "the same with `pairs` a hundredth of all",
            partial(gaussian, pairs=max(1000, args.rows[-1] ** 2 // 50)),
            args.rows[-1],
        )
    ]
    estimates += [(f"`kid`, {rows:,} rows", fastmmd.kid, rows) for rows in args.rows]  # type: ignore[misc]
    yield (
        f"Share of {args.trials:,} intervals that cover the truth, for unit Gaussians in "
        f"{FEATURES} dimensions."
    )
    yield table(
        ["estimate", *(f"shift {shift:g}" for shift in shifts)],
        [
            [
                name,
                *(
                    coverage(
                        f, rows, s, gaussian_kid(s) if "kid" in name else gaussian_mmd2(s, 3.0), args.trials
                    )
                    for s in shifts
                ),
            ]
            for name, f, rows in estimates
        ],
    )
    rows = [
        [name, *(null_coverage(draw, count, args.trials) for count in (20, 300))]
        for name, draw in SKEWED.items()
    ]
    yield table(["`kid` of equal distributions", "20 against 300 rows", "300 against 300"], rows)


def main(argv: list[str] | None = None) -> None:
    parser = arguments("coverage", __doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--trials", type=int, default=1000)
    write_report(sections, parser.parse_args(argv))


if __name__ == "__main__":
    main()
