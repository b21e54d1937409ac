"""The pair sum of one problem on CPU, in float32 tiles that stay in cache."""

import torch
from torch import Tensor

from ..interface import AA, AB, BB, BLOCK_SIDES, PairSum, cancellation_limit, spans, tile_pairs
from .distances import Float32Rows, Tile
from .mixture import accumulate, kernel_values
from .products import add_product

TILE_SIDE = 384
FLOAT64_SUM_PAIRS = 1 << 15  # a larger tile has enough rows to average out float32 row sums


def _weighted_sum(values: Tensor, weights: Tensor | None) -> float:
    if weights is not None:
        values = values * weights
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
        self.gradients: list[Tensor | None] = [None, None]
        self.pull = torch.zeros(len(self.rows.centred), dtype=torch.float64)
        self.mass = torch.zeros_like(self.pull)  # Σ_j |C_ij|: the size of the terms that may cancel

    def run(self) -> bool:
        """Fill `sums` and `gradients`. False means that float32 was not enough."""
        if not self.rows.finite:
            return False
        if len(self.task.blocks) == 3 and len(self.pull) <= TILE_SIDE // 2:
            self._single_tile()
        else:
            for block in self.task.blocks:
                self._block(block)
        return all(self._finish_gradient(side) for side in (0, 1) if self.task.wanted[side])

    def _local(self, side: int, span: slice) -> slice:
        return slice(span.start - self.ranges[side].start, span.stop - self.ranges[side].start)

    def _single_tile(self) -> None:
        """All three blocks from one product: with few rows, call overhead is much of the time."""
        everything = slice(0, len(self.pull))
        parts = [(self.ranges[left], self.ranges[right]) for left, right in BLOCK_SIDES]
        weights = [self.task.weights(block, self.problem, slice(None), slice(None)) for block in (AA, BB, AB)]
        outputs, coefficients = self._evaluate(self.rows.tile(everything, everything))
        for index, values in outputs:
            for block, part in enumerate(parts):
                self.sums[block][index] += _weighted_sum(values[part], weights[block])
        if coefficients is None:
            return
        for side in (0, 1):
            if self.task.wanted[side]:
                own, other = self.ranges[side], self.ranges[1 - side]
                for block, columns, factor in ((side, own, -4.0), (AB, other, -2.0)):
                    piece, weight = (
                        coefficients[own, columns].mul_(factor * self.scales[block]),
                        weights[block],
                    )
                    if weight is not None:
                        piece.mul_(weight.T if side else weight)
                self._push(side, own, everything, coefficients[own], 1.0, signed=True)

    def _block(self, block: int) -> None:
        left, right = BLOCK_SIDES[block]
        row_spans, column_spans = (
            spans(self.ranges[side].start, self.ranges[side].stop, TILE_SIDE, 16) for side in (left, right)
        )
        factor = self.scales[block] * (-2.0 if block == AB else -4.0)
        differentiate = self.task.wanted[left] or self.task.wanted[right]
        for rows, columns in tile_pairs(row_spans, column_spans, block != AB):
            weights = self.task.weights(
                block, self.problem, self._local(left, rows), self._local(right, columns)
            )
            outputs, coefficients = self._evaluate(self.rows.tile(rows, columns), differentiate)
            copies = 2 if block != AB and rows != columns else 1
            for index, values in outputs:
                self.sums[block][index] += copies * _weighted_sum(values, weights)
            if coefficients is None:
                continue
            if weights is not None:
                coefficients.mul_(weights)
            signed = self.task.dense is not None or self.task.mix is not None
            if self.task.wanted[left]:
                self._push(left, rows, columns, coefficients, factor, signed)
            if self.task.wanted[right] and rows != columns:
                self._push(right, columns, rows, coefficients.T, factor, signed)

    def _evaluate(
        self, tile: Tile, differentiate: bool = True
    ) -> tuple[list[tuple[int, Tensor]], Tensor | None]:
        """The kernel values of each output, and Σ γ k if a gradient is wanted."""
        task = self.task
        differentiate = differentiate and any(task.wanted)
        outputs, total, coefficients = [], None, None
        for index, values in kernel_values(tile, self.gammas, summed=not task.per_sigma and task.mix is None):
            if differentiate:
                coefficients = accumulate(coefficients, values, self.slopes[index])
            if len(self.gammas) == 1:
                total = values
            elif task.per_sigma:
                outputs.append((index, values.clone()))
            else:
                total = accumulate(total, values)
        return outputs if total is None else [(0, total)], coefficients

    def _push(
        self, side: int, rows: slice, columns: slice, tile: Tensor, factor: float, signed: bool
    ) -> None:
        gradient = self.gradients[side]
        if gradient is None:
            gradient = self.gradients[side] = torch.zeros_like(self.rows.centred[self.ranges[side]])
        add_product(gradient[self._local(side, rows)], tile, self.rows.centred[columns], -factor)
        pull = tile.sum(1)
        self.pull[rows].add_(pull, alpha=factor)
        self.mass[rows].add_(tile.abs().sum(1) if signed else pull.abs_(), alpha=abs(factor))

    def _finish_gradient(self, side: int) -> bool:
        rows, gradient = self.ranges[side], self.gradients[side]
        if gradient is None:
            self.gradients[side] = torch.zeros_like(self.rows.centred[rows])
            return True
        gradient.addcmul_(self.rows.centred[rows], self.pull[rows, None].float())
        terms = self.mass[rows].square().mul_(self.rows.norms[rows]).sum().item() ** 0.5
        size = torch.linalg.vector_norm(gradient).item()
        return self.task.precision == "tf32" or size >= cancellation_limit(len(self.pull)) * terms
