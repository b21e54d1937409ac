"""What a route is asked to compute.

Sets are contiguous (P, rows, D) tensors of float32 or float64, where P counts independent problems, and
rates are float64 (P, S). A route offers some of these, with F the profile summed over the rates:

    pair_sum(task, a, b, rates, weights)   Σ over blocks of scale · Σ_ij w_ij F(t_ij), and its gradients
    matrix(task, a, b, rates)              F(t_ij)
    margins(task, a, b, rates)             the float64 sums of its rows and of its columns
    product(task, a, b, rates, vectors, factors, mask)   Σ_j F(t_ij) (left_i · right_j) mask_ij vectors_j
    solve(task, gram, rhs)                 A rhs for A = (gram + ridge·I)⁻¹, or A gram A without `rhs`
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import _Profile as Profile

AA, BB, AB = range(3)
BLOCK_SIDES = ((0, 0), (1, 1), (0, 1))

Sums = tuple[Tensor, Tensor | None, Tensor | None]  # the float64 (P, outputs) total; gradients in a and b


class Task(NamedTuple):
    """Plain data, so that it can pass through a custom op."""

    profile: Profile
    backend: str
    precision: str
    blocks: str = "cross"  # "cross" is ab, "own" is aa with b the same set, and "all" is aa + bb − 2 ab
    weights: str = "Uniform"  # the name of their type
    average: bool = False  # divide each block by its number of pairs
    self_pairs: bool = True
    per_width: bool = False
    want_a: bool = False
    want_b: bool = False
    ridge: float = 0.0

    def scales(self, n: int, m: int) -> tuple[float, float, float]:
        """The factors of aa, bb and ab; 0 for a block that is left out."""
        aa, bb, ab = _SCALES[self.blocks]
        if not self.average:
            return aa, bb, ab
        left_out = not self.self_pairs
        return aa and aa / (n * (n - left_out)), bb and bb / (m * (m - left_out)), ab / (n * m)


_SCALES = {"all": (1.0, 1.0, -2.0), "own": (1.0, 0.0, 0.0), "cross": (0.0, 0.0, 1.0)}


class Shape(NamedTuple):
    problems: int
    n: int
    m: int
    features: int

    @staticmethod
    def of(a: Tensor, b: Tensor) -> "Shape":
        return Shape(a.shape[0], a.shape[1], b.shape[1], a.shape[2])


class SmallRoute(NamedTuple):
    """A route that needs only its tensors' memory, so that they may have any shape.

    `into(task, shape, a, b, rates, weights, total, least)` writes a total of either float type, no lower than
    `least`, and returns `Sums`, or None to decline.
    """

    into: Callable[..., Sums | None]
    matrix: Callable[..., Tensor] | None = None

    def pair_sum(
        self, task: Task, a: Tensor, b: Tensor, rates: Tensor, weights: "PairWeights"
    ) -> Sums | None:
        return self.into(task, Shape.of(a, b), a, b, rates, weights, rates.new_empty((len(a), 1)), -math.inf)


class BlockWeights(NamedTuple):
    """One block's w_ij: the product of whichever parts are given."""

    left: Tensor | None = None
    right: Tensor | None = None
    left_groups: Tensor | None = None
    right_groups: Tensor | None = None
    matrix: Tensor | None = None

    def transposed(self) -> "BlockWeights":
        matrix = None if self.matrix is None else self.matrix.mT
        return BlockWeights(self.right, self.left, self.right_groups, self.left_groups, matrix)

    def tile(self, rows: slice, columns: slice, symmetric: bool = False) -> "BlockWeights":
        if self.matrix is None:
            spans = (rows, columns, rows, columns)
            return BlockWeights(*(p if p is None else p[:, s].contiguous() for p, s in zip(self, spans)))  # noqa: B905
        matrix = self.matrix[:, rows, columns]
        if symmetric:
            matrix = torch.lerp(matrix, self.matrix[:, columns, rows].mT, 0.5)
        return BlockWeights(matrix=matrix if matrix.stride(2) == 1 else matrix.contiguous())

    def for_every_block(self) -> "PairWeights":
        left, right, left_groups, right_groups, matrix = self
        if left is None or right is None:
            return Uniform() if matrix is None else Dense(matrix, matrix, matrix)
        if left_groups is None or right_groups is None:
            return RankOne(left, right, left, right)
        return Groups(left, right, left_groups, right_groups)

    def dense(self) -> Tensor | None:
        """All of w, or None if it is all ones."""
        matrix = self.matrix
        if self.left is not None and self.right is not None:
            matrix = self.left.unsqueeze(2) * self.right.unsqueeze(1)
        if self.left_groups is not None and self.right_groups is not None:
            same = self.left_groups.unsqueeze(2) == self.right_groups.unsqueeze(1)
            matrix = same if matrix is None else matrix * same
        return matrix


class Uniform(NamedTuple):
    def block(self, block: int) -> BlockWeights:
        return _ONES


class RankOne(NamedTuple):
    """Float64 (P, rows) weights of each set's rows: in the block ab, and in the set's own block."""

    a: Tensor
    b: Tensor
    a_own: Tensor
    b_own: Tensor

    def block(self, block: int) -> BlockWeights:
        return BlockWeights(self.a, self.b) if block == AB else BlockWeights(self[2 + block], self[2 + block])


class Groups(NamedTuple):
    """Float64 weights and int64 groups of each set's rows. Only pairs within a group count."""

    a: Tensor
    b: Tensor
    a_groups: Tensor
    b_groups: Tensor

    def block(self, block: int) -> BlockWeights:
        left, right = BLOCK_SIDES[block]
        return BlockWeights(self[left], self[right], self[2 + left], self[2 + right])


class Dense(NamedTuple):
    """A float32 or float64 matrix for each block. It need not be symmetric."""

    aa: Tensor
    bb: Tensor
    ab: Tensor

    def block(self, block: int) -> BlockWeights:
        return BlockWeights(matrix=self[block])


PairWeights = Uniform | RankOne | Groups | Dense
WEIGHT_TYPES = {kind.__name__: kind for kind in (Uniform, RankOne, Groups, Dense)}
_ONES = BlockWeights()


class BuildError(RuntimeError):
    """A route's code could not be compiled or loaded on this device."""


def spans(count: int, longest: int, multiple: int = 1) -> list[slice]:
    """Cut a range into near-equal pieces, which wastes less than leaving a short last one."""
    pieces = -(-count // longest)
    step = -(-count // (pieces * multiple)) * multiple
    return [slice(first, min(first + step, count)) for first in range(0, count, step)]


def tile_pairs(rows: list[slice], columns: list[slice], symmetric: bool) -> Iterator[tuple[slice, slice]]:
    """Every tile of a block, or those on and above the diagonal of a symmetric one."""
    for index, row_span in enumerate(rows):
        for column_span in columns[index:] if symmetric else columns:
            yield row_span, column_span
