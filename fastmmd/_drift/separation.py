"""How well the kernel tells two sets apart, on rows that had no say in how it tells them."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._engine.ops import BoundKernel, margins
from .._engine.task import Options
from .._inputs import shuffled
from .._tables.changes import Size, size_of_numbers
from .splits import Splits

FITTED_ROWS, SCORED_ROWS = 500, 5000  # of each set, in each of two folds


class Separation(NamedTuple):
    size: Size  # the Kolmogorov–Smirnov distance between the two sets' heights
    rows: list[Tensor]  # for each set, the numbers of the rows that were scored
    heights: list[Tensor]  # how much more typical of the first set each is


def separation(
    kernel: BoundKernel,
    sets: tuple[Tensor, ...],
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

    def taken(side: int, rows: Tensor) -> Tensor:
        chosen = sets[side][None, rows.to(sets[side].device)]
        return chosen.to(torch.promote_types(chosen.dtype, torch.float32))  # Text is kept in float16.

    heights = []
    for fold in (0, 1):
        scored = torch.cat([taken(side, folds[side][fold]) for side in (0, 1)], 1)
        fitted = [taken(side, folds[side][1 - fold][:FITTED_ROWS]) for side in (0, 1)]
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
    # Where the folds' witnesses point opposite ways, as noise makes them, nothing was learned.
    size = size_of_numbers(each[0].numpy(), each[1].numpy(), splits.independent_share)
    return Separation(
        size if each[0].mean() > each[1].mean() else size._replace(value=0.0),
        [torch.cat(side) for side in folds],
        each,
    )
