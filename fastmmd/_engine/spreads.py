"""How far apart rows lie, by each rule, in torch ops whose shapes do not depend on which rows count.

Sets are (batch, rows, features), the masks of their counted rows (batch, rows), and results (batch, 1).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .task import BLIND_ABOVE, BLIND_BELOW, EXACT_MEDIAN_ROWS, SCALE_ROWS, TYPICAL_DISTANCE

GOLDEN_RATIO = 0.6180339887498949


def counted_masks(sets: Sequence[Tensor], row_weights: Sequence[Tensor | None]) -> list[Tensor]:
    """Every row counts but those of weight zero."""
    return [
        torch.ones_like(rows[:, :, 0], dtype=torch.bool) if weights is None else weights != 0
        for rows, weights in zip(sets, row_weights, strict=False)
    ]


def summed_variance(residuals: Tensor, counted: Tensor) -> Tensor:
    """Of rows less one of them, which are zero where they do not count."""
    count = counted.sum(1, keepdim=True)
    squares = residuals.square().sum(1) - residuals.sum(1).square() / count
    return squares.sum(1, keepdim=True) / (count - 1)


def median_square(squares: Tensor, counted: Tensor) -> Tensor:
    """The squared median distance, from all (batch, rows, rows) squared ones. Where the plain median is zero,
    it is that of the positive distances."""
    first, second = torch.triu_indices(squares.shape[1], squares.shape[1], 1, device=squares.device)
    squares, pairs = squares[:, first, second], counted[:, first] & counted[:, second]
    ordered = squares.where(pairs, torch.finfo(squares.dtype).max).sort(1).values
    count, zeros = pairs.sum(1, keepdim=True), (ordered == 0).sum(1, keepdim=True)
    skipped = torch.where(zeros > count // 2, zeros, 0)
    middle = torch.cat([skipped + count - 1, skipped + count], 1) // 2
    roots = ordered.gather(1, middle.clamp(max=count - 1).clamp(min=0)).sqrt()
    return roots.mean(1, keepdim=True).square() + 0 * ordered[:, -1:]  # which keeps a NaN


def squared_scale(sets: Sequence[Tensor], counted: Sequence[Tensor]) -> Tensor:
    """The square of the power of two by which blind bandwidths are multiplied; 1 where they are not blind."""
    slots = torch.arange(min(SCALE_ROWS, max(rows.shape[1] for rows in sets)), device=sets[0].device)
    counts = torch.stack([mask.sum(1, keepdim=True) for mask in counted])
    ranks = (slots * 65536 + slots * 40503 % 65536) * counts.clamp(min=SCALE_ROWS) // (65536 * SCALE_ROWS)
    sample = torch.stack(list(map(_rows_of_rank, sets, counted, ranks))).double()
    sample = sample.where((ranks < counts).unsqueeze(3), math.nan)
    distances = torch.cdist(sample, sample, compute_mode="donot_use_mm_for_euclid_dist").triu(1).flatten(2)
    distinct = (distances > 0) & (distances < math.inf)
    pairs = distinct.sum(2, keepdim=True)
    too_wide = 10 * (distinct & (distances <= BLIND_ABOVE)).sum(2, keepdim=True) <= pairs
    too_narrow = ~(distinct & (distances >= BLIND_BELOW)).any((0, 2)).unsqueeze(1)
    medians = distances.where(distinct, math.inf).sort(2).values.gather(2, (pairs - 1).clamp(min=0) // 2)
    typical = medians.where((too_wide | too_narrow) & (pairs > 0), 0).amax(0)
    return (2 * ((typical / TYPICAL_DISTANCE).log2() + 0.5).floor()).exp2().where(typical > 0, 1)


def median_sample(sets: Sequence[Tensor], counted: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """As many rows as a route takes a median of, and which of them count. Each set gives its share, one from
    each of so many equal stretches, at offsets that no period in the data can match."""
    counts = [mask.sum(1, keepdim=True) for mask in counted]
    total = torch.stack(counts).sum(0).clamp(min=EXACT_MEDIAN_ROWS)
    slots = torch.arange(EXACT_MEDIAN_ROWS, device=total.device)
    sample, filled = sets[0].new_zeros(()), torch.zeros_like(total)
    for rows, mask, count in zip(sets, counted, counts, strict=True):
        taken, stretch = (count * EXACT_MEDIAN_ROWS // total).clamp(min=1), slots - filled
        first, stop = stretch * count // taken, (stretch + 1) * count // taken
        ranks = first + ((stretch.double() * GOLDEN_RATIO).frac() * (stop - first)).long()
        sample = _rows_of_rank(rows, mask, ranks).where((stretch >= 0).unsqueeze(2), sample)
        filled = filled + taken.minimum(count)
    return sample, slots < filled


def _rows_of_rank(rows: Tensor, counted: Tensor, ranks: Tensor) -> Tensor:
    """By their places among the counted rows. A rank beyond those gives any row."""
    places = torch.searchsorted(counted.cumsum(1), ranks, right=True).clamp(max=rows.shape[1] - 1)
    return rows.take_along_dim(places.unsqueeze(2), 1)
