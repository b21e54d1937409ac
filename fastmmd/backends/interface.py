"""What a backend has to offer.

Samples are contiguous (P, rows, D) tensors of float32 or float64, where P counts independent problems.
Bandwidths arrive as `gammas`, a float64 (P, S) tensor of 1 / 2σ².
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

LOG2_E = 1.4426950408889634
PEAK_SHARE = 3  # One dominant term has no others to average its rounding with, so it counts this much more.

AA, BB, AB = range(3)
BLOCK_SIDES = ((0, 0), (1, 1), (0, 1))


@dataclass(frozen=True)
class PairSum:
    """Σ over the blocks aa, bb and ab of scale · Σ_ij w_ij k(row i, column j).

    w is the product of whichever are given: row weights, a dense matrix, and equality of groups.
    """

    sets: tuple[Tensor, Tensor]
    gammas: Tensor
    scales: Tensor  # (P, 3) float64
    blocks: Sequence[int]
    row_weights: tuple[Tensor, Tensor] | None = None  # (P, n), (P, m)
    dense: tuple[Tensor, Tensor, Tensor] | None = None  # one matrix a block
    groups: tuple[Tensor, Tensor] | None = None  # int64 (P, n), (P, m)
    mix: Tensor | None = None  # (P, S): each bandwidth's factor in the gradient
    self_pairs: bool = True
    per_sigma: bool = False
    moment: bool = False  # sum d²·k in place of k, for the derivative in gamma
    wanted: tuple[bool, bool] = (False, False)  # which sets need a gradient
    precision: str = "float32"

    @property
    def outputs(self) -> int:
        return self.gammas.shape[1] if self.per_sigma else 1

    @property
    def slopes(self) -> Tensor:
        """Each bandwidth's factor in −∂k/∂d²."""
        return self.gammas if self.mix is None else self.gammas * self.mix

    def weights(self, block: int, problems: slice | int, rows: slice, columns: slice) -> Tensor | None:
        """One tile of w, made symmetric in the blocks aa and bb; None where it is all ones."""
        left, right = BLOCK_SIDES[block]
        if self.dense is not None:
            tile = self.dense[block][problems, rows, columns]
            if block == AB:
                return tile
            mirror = tile if rows == columns else self.dense[block][problems, columns, rows]
            return torch.lerp(tile, mirror.mT, 0.5)
        if self.row_weights is None:
            return None
        tile = self.row_weights[left][problems, rows, None] * self.row_weights[right][problems, None, columns]
        if self.groups is not None:
            tile *= self.groups[left][problems, rows, None] == self.groups[right][problems, None, columns]
        return tile


class PairSumResult(NamedTuple):
    sums: Tensor  # (P, 3, outputs) float64, before scaling
    gradients: list[Tensor | None]  # of the scaled total, for each wanted set


class Backend(Protocol):
    def pair_sum(self, task: PairSum) -> PairSumResult: ...

    def gram(self, a: Tensor, b: Tensor | None, gammas: Tensor | None, precision: str) -> Tensor:
        """The mixture's (P, n, m) gram matrix, or the squared distances if `gammas` is None."""

    def kernel_matmul(self, a: Tensor, b: Tensor, vectors: Tensor, gammas: Tensor, precision: str) -> Tensor:
        """K_s(a, b) @ vectors for each bandwidth: (P, m, R) to (P, S, n, R)."""

    def ridge_solve(self, y: Tensor, rhs: Tensor | None, gammas: Tensor, ridge: float) -> Tensor:
        """A @ rhs for A = (K_y + ridge·I)⁻¹, or A K_y A without `rhs`. Float64; NaN if it fails."""


def cancellation_limit(rows: int) -> float:
    """A gradient formed as r·z − C·z in float32 errs by up to 2e-7 of its terms, and less over many tiles.

    When it comes out smaller than this share of them, the backends form it again in float64.
    """
    return 4e-3 * min(1.0, max(0.25, (2048 / rows) ** 0.5))


def spans(start: int, stop: int, longest: int, multiple: int = 1) -> list[slice]:
    """Cut a range into near-equal pieces, which wastes less than leaving a short last one."""
    count = -(-(stop - start) // longest)
    step = -(-(stop - start) // (count * multiple)) * multiple
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def tile_pairs(rows: list[slice], columns: list[slice], symmetric: bool) -> Iterator[tuple[slice, slice]]:
    """Every tile of a block, or those on and above the diagonal of a symmetric one."""
    for index, row_span in enumerate(rows):
        for column_span in columns[index:] if symmetric else columns:
            yield row_span, column_span


def robust_centre(samples: Tensor) -> Tensor:
    """A (..., 1, D) point amid the rows that no few outliers can move: a median of three medians of three."""
    count = samples.shape[-2]
    if count < 9:
        return samples[..., count // 2 : count // 2 + 1, :]
    picked = samples[..., : count // 9 * 9 : count // 9, :]
    for _ in range(2):
        first, second, third = picked.chunk(3, dim=-2)
        picked = third.clamp(torch.minimum(first, second), torch.maximum(first, second))
    return picked
