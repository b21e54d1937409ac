"""Reproduces the RKE poster's experiments, and shows the bias of subsampled spectra."""

import argparse
from collections.abc import Iterator

import torch
from matplotlib.figure import Figure
from torch import Tensor

import fastmmd

from ..report import table
from .common import arguments, labelled_pixels, write_report

DEVIATION, DIMENSIONS = 0.1, 8
Rows = list[list[float]]


def mixtures(count: int) -> Rows:
    rows = []
    for modes in (1, 2, 5, 10, 25, 100):
        samples = DEVIATION * torch.randn(count, DIMENSIONS) + 20 * torch.randint(modes, (count, 1))
        overlap = (1 + 4 * DEVIATION**2) ** (-DIMENSIONS / 2)
        expected = 1 / (1 / count + (1 - 1 / count) * overlap / modes)
        rows.append([modes, fastmmd.mode_count(samples, sigma=1).item(), expected])
    return rows


def dropped_classes(pool: Tensor, labels: Tensor, real: Tensor, sigma: float) -> Rows:
    rows = []
    for classes in range(10, 0, -1):
        kept = pool[labels < classes][: len(real)]
        scores = fastmmd.precision_recall(real, kept)._asdict()
        entropies = fastmmd.mode_count(kept, sigma=sigma), fastmmd.rrke(kept, real, sigma=sigma)
        rows.append([classes, *(value.item() for value in entropies), scores["recall"], scores["coverage"]])
    return rows


def convergence(samples: Tensor, real: Tensor, sigma: float) -> Rows:
    rows = []
    for count in (len(real) >> shift for shift in range(5, -1, -1)):
        scores = fastmmd.precision_recall(real[:count], samples[:count])._asdict()
        modes = fastmmd.mode_count(samples[:count], sigma=sigma).item()
        rows.append([count, modes, scores["recall"], scores["coverage"]])
    return rows


def subsampling(samples: Tensor, real: Tensor, sigma: float) -> Rows:
    return [
        [
            count,
            fastmmd.rrke(samples, real, sigma=sigma, subsample=count).item(),
            fastmmd.vendi(samples, sigma=sigma, subsample=count).item(),
        ]
        for count in (len(real) >> shift for shift in range(4, -1, -1))
    ]


def sections(args: argparse.Namespace) -> Iterator[str]:
    images, labels = labelled_pixels("mnist", args.mnist)
    count = args.count
    real, pool, labels = images[: 4 * count], images[4 * count :], labels[4 * count :]
    half = pool[labels < 5]
    sigma = fastmmd.median_sigma(real).item() / 2
    yield f"MNIST pixels in [−1, 1], σ = {sigma:.3g} (half the median distance)."
    mixed = mixtures(5 * count)
    yield from ("## Gaussian mixtures", table(["modes", "mode count", "closed form"], mixed))
    dropped = dropped_classes(pool, labels, real[:count], sigma)
    yield from ("## Dropped classes", table(["classes", "mode count", "RRKE", "recall", "coverage"], dropped))
    growing = convergence(half, real, sigma)
    yield from ("## Sample size, five classes", table(["n", "mode count", "recall", "coverage"], growing))
    subsampled = subsampling(half[: 2 * count], real[: 2 * count], sigma)
    yield from ("## Subsampling, five classes", table(["rows", "RRKE", "Vendi"], subsampled))

    figure = Figure(figsize=(11, 2.8), layout="constrained")
    first, *middle, last = figure.subplots(1, 4)
    modes, found, expected = torch.tensor(mixed).T
    first.loglog(modes, expected, label="closed form")
    first.loglog(modes, found, "o", label="mode count")
    first.set(xlabel="Gaussians in the mixture")
    classes, *columns = torch.tensor(dropped).T
    for axes, name, column in zip(middle, ("mode count", "RRKE"), columns, strict=False):
        axes.plot(classes, column, "o-", label=name)
        axes.set(xlabel="MNIST classes kept")
    sizes, *columns = torch.tensor(growing).T
    for name, column in zip(("mode count", "recall", "coverage"), columns, strict=True):
        last.semilogx(sizes, column / column[-1], "o-", label=name, base=2)
    last.set(xlabel="samples", ylabel="relative to the largest sample")
    for axes in figure.axes:
        axes.legend()
    figure.savefig(args.out / "poster.png")
    yield "![The first three tables](poster.png)"


def main(argv: list[str] | None = None) -> None:
    parser = arguments("poster", __doc__, "mnist")
    parser.add_argument("--count", type=int, default=2000, help="images in each set as classes are dropped")
    write_report(sections, parser.parse_args(argv))


if __name__ == "__main__":
    main()
