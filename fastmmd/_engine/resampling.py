"""The sums that the permutation tests need, with one pass over the kernel for all permutations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import tiles
from .ops import BoundKernel, margins, matrix
from .recorder import tracked
from .task import Options, Task, spans

BAND = 256  # diagonals at a time
SUMMED_ENTRIES = 1 << 19


def quadratic_forms(
    kernel: BoundKernel, rows: Tensor, vectors: Tensor, per_bandwidth: bool, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    """vᵀKv, 1ᵀKv and 1ᵀK1 without self-pairs, summed over the batch, as (bandwidths, vectors)."""
    task = Task(kernel.profile, options, blocks="own", self_pairs=False)
    outputs = kernel.rates.split(1, 1) if per_bandwidth else [kernel.rates]
    quadratic = kernel.rates.new_zeros(len(outputs), vectors.shape[1])
    row_sums = kernel.rates.new_zeros(len(outputs), len(vectors))
    # K is symmetric, so a tile above the diagonal counts twice. Small tiles waste less of those on it.
    side = min(tiles.tile_side(rows[:1]), max(256, rows.shape[1] // 6))
    for down, across, tile_task in tiles.each_tile(task, rows, rows, upper=True, side=side):
        for index, gram in enumerate(_summed_grams(tile_task, rows[:, down], rows[:, across], outputs)):
            quadratic[index].add_(
                _forms(task, gram, vectors[down], vectors[across]), alpha=1 if down == across else 2
            )
            row_sums[index, down] += gram.sum(1, dtype=torch.float64)
            if down != across:
                row_sums[index, across] += gram.sum(0, dtype=torch.float64)
    linear = [row_sums[:, span] @ vectors[span].double() for span in spans(len(vectors), side)]
    return quadratic, torch.stack(linear).sum(0), row_sums.sum(1, keepdim=True)


def _summed_grams(task: Task, left: Tensor, right: Tensor, outputs: Sequence[Tensor]) -> list[Tensor]:
    """All problems meet the same vectors, so their kernels can be added first."""
    totals: list[Any] = []
    for part in spans(len(left), max(1, SUMMED_ENTRIES // (left.shape[1] * right.shape[1]))):
        distances = tiles.arguments(task, left[part], right[part]) if len(outputs) > 1 else None
        grams = [tiles.gram_tile(task, left[part], right[part], rates[part], distances) for rates in outputs]
        if len(left) == 1:
            return [gram[0] for gram in grams]
        sums = [gram.sum(0, dtype=torch.float64) for gram in grams]
        totals = [total + more for total, more in zip(totals, sums, strict=True)] if totals else sums
    return totals


def _forms(task: Task, gram: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The diagonal of leftᵀ gram right, in float64."""
    products = tiles.multiplied(task, gram[None], right[None].to(gram.dtype))[0].mul_(left)
    return products.sum(0).double()


def signed_contrasts(
    kernel: BoundKernel,
    real: Tensor,
    generated: Tensor,
    conditions: Tensor,
    y_kernels: list[BoundKernel],
    signs: Tensor,
    options: Options,
) -> Tensor:
    """Σ over i ≠ j of s_i s_j k(y_i, y_j) (L_xx + L_x′x′ − L_xx′ − L_x′x)_ij, for each of `y_kernels` and
    each column s of `signs`. Without `y_kernels`, the conditions are labels."""
    task = Task(kernel.profile, options, blocks="own")
    totals = kernel.rates.new_zeros(max(1, len(y_kernels)), signs.shape[1])
    for rows, columns, tile_task in tiles.each_tile(
        task, real, real, upper=True, side=tiles.tile_side(real) // 2
    ):
        left, right = (torch.cat([real[:, span], generated[:, span]], 1) for span in (rows, columns))
        both = tiles.gram_tile(tile_task, left, right, kernel.rates)[0]
        contrast = torch.sub(*torch.sub(*both.chunk(2)).chunk(2, 1))
        if rows == columns:
            contrast.fill_diagonal_(0)
        nearness = [
            matrix(each, conditions[:, rows], conditions[:, columns], options)[0] for each in y_kernels
        ]
        for total, weights in zip(
            totals, nearness or [conditions[0, rows, None] == conditions[0, columns]], strict=True
        ):
            forms = _forms(task, (contrast * weights).to(real.dtype), signs[rows], signs[columns])
            total.add_(forms, alpha=1 if rows == columns else 2)
    return totals


class CentredGram:
    """H K H, by its wrapped diagonals."""

    def __init__(self, kernel: BoundKernel, rows: Tensor, options: Options) -> None:
        self.kernel, self.options = kernel._replace(learned=False), options
        self.rows = rows
        means = margins(kernel, rows, None, options, self_pairs=True)[0][0] / rows.shape[1]
        self.effects = (means - means.mean() / 2).to(self.rows.dtype)

    def band(self, order: Tensor, offsets: slice) -> Tensor:
        """(offsets, n): entry (d, i) pairs the rows at places i and i + d of `order`."""
        n, width, device = len(order), offsets.stop - offsets.start, self.rows.device
        height = min(n, BAND)
        starts = torch.arange(0, n, height, device=device)[:, None]
        left = order.to(device)[(starts + torch.arange(height, device=device)) % n]
        right = order.to(device)[(starts + offsets.start + torch.arange(height + width, device=device)) % n]
        kernel = self.kernel._replace(rates=self.kernel.rates.expand(len(starts), -1))
        tiles = matrix(kernel, self.rows[0, left], self.rows[0, right], self.options)
        tiles.sub_(self.effects[left].unsqueeze(2)).sub_(self.effects[right].unsqueeze(1))
        skewed = tiles.as_strided((width, len(starts), height), (1, tiles.stride(0), tiles.stride(1) + 1))
        return skewed.reshape(width, -1)[:, :n]


def shifted_inner_products(
    first: CentredGram, first_order: Tensor, second: CentredGram, second_order: Tensor
) -> Tensor:
    """Σ_ij K_ij L_(i+s)(j+s) for each s.

    Along each wrapped diagonal of the two matrices that is a circular correlation, which a Fourier transform
    gives for every s at once.
    """
    n, spectrum = len(first_order), torch.zeros((), dtype=torch.complex128, device=first.rows.device)
    for offsets in tracked(spans(n // 2 + 1, BAND)):
        distances = torch.arange(offsets.start, offsets.stop, device=first.rows.device)[:, None]
        copies = 2 - (2 * distances % n == 0).int()  # The diagonals d and n − d hold the same pairs.
        left = torch.fft.rfft(first.band(first_order, offsets) * copies)
        right = torch.fft.rfft(second.band(second_order, offsets))
        spectrum = spectrum + (left.conj() * right).sum(0).to(torch.complex128)
    return torch.fft.irfft(spectrum, n)
