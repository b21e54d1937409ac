"""How well the kernel tells two sets apart, on rows that had no say in how it tells them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._engine.ops import BoundKernel, margins
from .._engine.task import Options
from .._inputs import shuffled
from .._losses.bandwidths import bind
from .._tables.changes import Size, size_of_order
from .._tables.columns import Column
from ..kernels import Gaussian
from .splits import Splits

FITTED_ROWS, SCORED_ROWS = 500, 5000  # of each set, in each of two folds
CONTENT_WIDTH = 512
Take = Callable[[Tensor], Tensor]  # gives the rows of these numbers, which count on from one set to the other


class Separation(NamedTuple):
    size: Size  # the Kolmogorov–Smirnov distance between the two sets' heights
    rows: list[Tensor]  # for each set, the numbers of the rows that were scored
    heights: list[Tensor]  # how much more typical of the first set each is


def separation_of_content(column: Column, splits: Splits, source: torch.Generator | None) -> Separation:
    """For a column's text or lists alone."""
    vectors, options = column.vectors, Options("torch", "float32")
    assert vectors is not None
    probe = vectors.projected(CONTENT_WIDTH, column.codes[:: 1 + len(column.codes) // 1000])
    kernel = Gaussian(float(probe.var(0, correction=0).sum().sqrt().clamp(min=1e-6)))

    def take(rows: Tensor) -> Tensor:
        return vectors.projected(CONTENT_WIDTH, column.codes[rows.numpy()])

    return separation(bind(kernel, [probe[None]], options), take, splits, source, options)


def separation(
    kernel: BoundKernel,
    take: Take,
    splits: Splits,
    source: torch.Generator | None,
    options: Options,
) -> Separation:
    """Each fold is scored by the witness of the other. A group's rows stay in one fold."""
    n, units = splits.n, splits.unit_of_row
    fold_of_unit = shuffled(len(splits.sizes), source) % 2
    if splits.pairs is not None:
        fold_of_unit[splits.pairs[1]] = fold_of_unit[splits.pairs[0]]
    folds = []
    for first, count in ((0, n), (n, len(units) - n)):
        order = shuffled(count, source)
        second = (
            fold_of_unit[units[first + order]].bool()
            if splits.grouped
            else torch.arange(count, device="cpu") % 2 == 1
        )
        folds.append([order[~second][:SCORED_ROWS], order[second][:SCORED_ROWS]])
    if not all(len(rows) for side in folds for rows in side):
        return Separation(Size(0.0), [units[:0]] * 2, [units[:0].double()] * 2)

    heights = []
    for fold in (0, 1):
        scored = take(torch.cat([folds[0][fold], n + folds[1][fold]]))[None]
        fitted = [take(side * n + folds[side][1 - fold][:FITTED_ROWS])[None] for side in (0, 1)]
        means = [
            margins(kernel, scored, rows, options, self_pairs=True)[0][0].cpu() / rows.shape[1]
            for rows in fitted
        ]
        height = means[0] - means[1]
        # Rounding must not tell equal rows apart.
        height = (
            (height / (1e-5 * max(float(means[0].abs().max()), 1e-300))).round()
            if height.abs().max() < 1e-4 * means[0].abs().max()
            else height
        )
        heights.append((height - height.mean()).split([len(folds[side][fold]) for side in (0, 1)]))
    each = [torch.cat(parts) for parts in zip(*heights, strict=True)]
    levels, places = torch.cat(each).unique(return_inverse=True)
    counts = [np.bincount(part, minlength=len(levels)) for part in np.split(places.numpy(), [len(each[0])])]
    size = size_of_order(np.array(counts), splits.independent_share)
    # Where the folds' witnesses point opposite ways, as noise makes them, nothing was learned.
    return Separation(
        size if each[0].mean() > each[1].mean() else size._replace(value=0.0),
        [torch.cat(side) for side in folds],
        each,
    )
