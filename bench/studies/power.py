"""The level and the power of `mmd_test` on real shifts."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import torch
from scipy.stats import ks_2samp
from torch import Tensor

import fastmmd
from fastmmd._inputs import Array

from ..report import table
from .common import arguments, labelled_pixels, write_report

LEVEL, PERMUTATIONS = 0.05, 199


def alibi_pvalue(a: Array, b: Array) -> float:
    """The default of alibi-detect's `MMDDrift`: one Gaussian whose 2σ² is the median squared distance."""
    return fastmmd.mmd_test(
        a, b, sigmas=fastmmd.median_sigma(a, b).item() / 2**0.5, permutations=PERMUTATIONS
    ).pvalue


def ks_pvalue(a: Tensor, b: Tensor) -> float:
    """Per-column Kolmogorov–Smirnov with Bonferroni's correction. Only the worst column needs SciPy."""
    first, second = (rows.T.contiguous().sort().values for rows in (a, b))
    pooled = torch.cat([first, second], 1)
    below = [torch.searchsorted(rows, pooled, right=True) / rows.shape[1] for rows in (first, second)]
    worst = (below[0] - below[1]).abs().amax(1).argmax()
    return ks_2samp(first[worst].numpy(), second[worst].numpy(), method="asymp").pvalue * a.shape[1]


def rejection_rates(draw: Callable[[], tuple[Tensor, Tensor]], trials: int) -> list[float]:
    """With the default bandwidths, with the median alone, and by the two common detectors."""
    pvalues = [
        [
            fastmmd.mmd_test(*sets, sigmas=sigmas, permutations=PERMUTATIONS).pvalue
            for sigmas in (None, "median")
        ]
        + [
            alibi_pvalue(*sets),
            ks_pvalue(*sets),
        ]
        for sets in (draw() for _ in range(trials))
    ]
    return (torch.tensor(pvalues, dtype=torch.float64) <= LEVEL).double().mean(0).tolist()


def thinned(images: Tensor, labels: Tensor, rows: int, share: float) -> tuple[Tensor, Tensor]:
    order = torch.randperm(len(images))[: 4 * rows]
    first, rest = order[:rows], order[rows:]
    kept = (labels[rest] != 0) | (torch.rand(len(rest)) >= share)
    return images[first], images[rest[kept][:rows]]


def noisy(images: Tensor, rows: int, deviation: float) -> tuple[Tensor, Tensor]:
    a, b = images[torch.randperm(len(images))[: 2 * rows]].chunk(2)
    return a, b + deviation * torch.randn_like(b)


def sections(args: argparse.Namespace) -> Iterator[str]:
    digits, labels = labelled_pixels("mnist", args.mnist)
    photos, _ = labelled_pixels("cifar10", args.cifar10)
    draws: dict[str, Callable[[], tuple[Tensor, Tensor]]] = {}
    for share in (0, 0.5, 0.75, 1):
        draws[f"MNIST, {share:.0%} of zeros removed"] = partial(thinned, digits, labels, args.rows, share)
    for deviation in (0, 0.1, 0.15, 0.2):
        draws[f"CIFAR-10, noise of deviation {deviation}"] = partial(noisy, photos, args.rows, deviation)
    yield (
        f"Share of {args.trials} tests that reject at level {LEVEL}, with {args.rows} images a side and "
        f"{PERMUTATIONS} permutations."
    )
    rows = [(name, *rejection_rates(draw, args.trials)) for name, draw in draws.items()]
    yield table(["second set", "default", 'sigmas="median"', "alibi-detect's rule", "KS, Bonferroni"], rows)


def main(argv: list[str] | None = None) -> None:
    parser = arguments("power", __doc__, "mnist", "cifar10")
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--trials", type=int, default=200)
    write_report(sections, parser.parse_args(argv))


if __name__ == "__main__":
    main()
