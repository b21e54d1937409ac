"""The pair sum of one problem on CPU, in float32 tiles that stay in cache."""

import torch
from torch import Tensor

from ..interface import (
    AA,
    AB,
    BLOCK_SIDES,
    PEAK_SHARE,
    PairSum,
    PairSumResult,
    cancellation_limit,
    spans,
    tile_pairs,
)
from . import native
from .distances import Float32Rows, Tile
from .mixture import accumulate, fused_sum, kernel_values
from .products import USE_ONEDNN, add_product

TILE_SIDE = 768 if USE_ONEDNN else 1024
FLOAT64_SUM_PAIRS = 1 << 15  # a larger tile has enough rows to average out float32 row sums
REPEATS_FACTOR = 10  # Repeated rows round alike, so their errors add up where others average out.


def _total(values: Tensor) -> float:
    if values.numel() > FLOAT64_SUM_PAIRS:
        values = values.sum(1)
    return values.sum(dtype=torch.float64).item()


class Float32PairSum:
    """Self-pairs are left to the caller.

    With C = w · Σ γ k, a row's gradient is a multiple of Σ_j C_ij (z_i − z_j) = pull_i · z_i − (C z)_i.
    """

    def __init__(self, task: PairSum, problem: int) -> None:
        self.task, self.problem = task, problem
        a, b = (rows[problem] for rows in task.sets)
        self.rows = Float32Rows(a) if list(task.blocks) == [AA] else Float32Rows(a, b)
        self.ranges = (slice(0, len(a)), slice(len(a), len(self.rows.centred)))
        self.gammas: list[float] = task.gammas[problem].tolist()
        self.slopes: list[float] = task.slopes[problem].tolist()
        self.scales: list[float] = task.scales[problem].tolist()
        self.sums = [[0.0] * task.outputs for _ in range(3)]
        self.gradients = {
            side: torch.zeros_like(self.rows.centred[self.ranges[side]])
            for side in (0, 1)
            if task.wanted[side]
        }
        # `mass` is the size of the terms that may cancel, and `peak` the largest of them.
        self.pull, self.mass, self.peak = a.new_zeros(3, len(self.rows.centred), dtype=torch.float64)

    def run(self) -> PairSumResult | None:
        """None means that float32 was not enough."""
        if not self.rows.finite:
            return None
        for block in self.task.blocks:
            self._block(block)
        if not all(self._finish_gradient(side) for side in self.gradients):
            return None
        gradients = [self.gradients[side].unsqueeze(0) if side in self.gradients else None for side in (0, 1)]
        return PairSumResult(self.pull.new_tensor([self.sums]), gradients)

    def _local(self, side: int, span: slice) -> slice:
        return slice(span.start - self.ranges[side].start, span.stop - self.ranges[side].start)

    def _block(self, block: int) -> None:
        left, right = BLOCK_SIDES[block]
        row_spans, column_spans = (
            spans(self.ranges[side].start, self.ranges[side].stop, TILE_SIDE, 16) for side in (left, right)
        )
        factor = self.scales[block] * (-2.0 if block == AB else -4.0)
        for rows, columns in tile_pairs(row_spans, column_spans, block != AB):
            weights = self.task.weights(
                block, self.problem, self._local(left, rows), self._local(right, columns)
            )
            tile = self.rows.tile(rows, columns)
            coefficients = self._evaluate(tile, block, weights, 2 if block != AB and rows != columns else 1)
            if coefficients is None:
                continue
            if left in self.gradients:
                self._push(left, rows, columns, coefficients, factor, tile)
            if right in self.gradients and rows != columns:
                self._push(right, columns, rows, coefficients.T, factor, tile)

    def _evaluate(self, tile: Tile, block: int, weights: Tensor | None, copies: int) -> Tensor | None:
        """Add the tile to the sums, and return w · Σ γ k if a gradient needs it."""
        task, sums, coefficients = self.task, self.sums[block], None
        differentiate = any(side in self.gradients for side in BLOCK_SIDES[block])
        if native.library is not None and task.outputs == 1:
            slopes = self.slopes if differentiate else None
            sums[0] += copies * fused_sum(tile, weights, self.gammas, slopes, summed=task.mix is None)
            return tile.distances if differentiate else None
        for index, values in kernel_values(tile, self.gammas, summed=not task.per_sigma and task.mix is None):
            sums[index * task.per_sigma] += copies * _total(values if weights is None else values * weights)
            if differentiate:
                coefficients = accumulate(coefficients, values, self.slopes[index])
        return coefficients if coefficients is None or weights is None else coefficients.mul_(weights)

    def _push(
        self, side: int, rows: slice, columns: slice, coefficients: Tensor, factor: float, tile: Tile
    ) -> None:
        add_product(
            self.gradients[side][self._local(side, rows)], coefficients, self.rows.centred[columns], -factor
        )
        pull = coefficients.sum(1)
        self.pull[rows].add_(pull, alpha=factor)
        signed = self.task.dense is not None or self.task.mix is not None
        sizes = coefficients.abs() if signed else coefficients
        self.mass[rows].add_(
            sizes.sum(1) if signed else pull, alpha=abs(factor) * (REPEATS_FACTOR if tile.repeats else 1)
        )
        if tile.near:
            self.peak[rows].clamp_(min=sizes.amax(1) * abs(factor))

    def _finish_gradient(self, side: int) -> bool:
        rows, gradient = self.ranges[side], self.gradients[side]
        gradient.addcmul_(self.rows.centred[rows], self.pull[rows, None].float())
        sizes = torch.add(self.mass[rows], self.peak[rows], alpha=PEAK_SHARE)
        terms = sizes.square_().mul_(self.rows.norms[rows]).sum().item() ** 0.5
        size = torch.linalg.vector_norm(gradient).item()
        return self.task.precision == "tf32" or size >= cancellation_limit(len(self.pull)) * terms
