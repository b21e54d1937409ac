"""What a route is asked to compute.

Sets are contiguous (batch, rows, features) tensors of float32 or float64. A kernel is Σ φ(rate · t) over its
bandwidths, where t is a pair's squared distance or dot product. A rate is a constant over σ², and a `rates`
tensor is float64 (batch, bandwidths). Each route has these functions, whose first argument is a `Task`:

    pair_sum(a, b, rates, weights, mix, distances)   Σ over blocks of scale · Σ_ij w_ij k_ij, and its
    gradients matrix(a, b, rates, distances)                   k_ij rates(a, b, rates)
    the rates that the task's rule gives for these sets multiply(left, right)                            a
    matrix product that no global setting makes coarser

Some also have `margins`, `dependence` or `solve`; `dispatch.plan` knows which.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ..kernels import _CustomProfile
from ..kernels import _Profile as Profile

AA, BB, AB = range(3)
EXACT_MEDIAN_ROWS = 4096  # A route takes a median over all pairs, so it is given no more rows than this.


def is_custom(profile: object) -> bool:
    return type(profile) is _CustomProfile


class Block(NamedTuple):
    """The pairs between two parts. Part 0 is `a`, and the later parts are the draws in `b`."""

    left: int
    right: int
    kind: int  # AA, BB or AB. All but AB see only the symmetric part of a dense W.
    scale: float


class Task(NamedTuple):
    """Plain data, so that it can pass through a custom op."""

    profile: Profile
    backend: str
    precision: str
    blocks: str = "cross"  # "cross" is ab, "own" is aa with b the same set, and "all" is aa + bb − 2 ab
    rule: str = ""  # "mean" or "median": the rates are to be divided by that squared spread of the rows
    constants: tuple[float, ...] = ()  # the rates, where no tensor is given
    weights: str = "Uniform"  # the name of their type
    average: bool = False  # divide each block by its number of pairs
    self_pairs: bool = True
    per_bandwidth: bool = False
    draws: int = 1  # b stacks this many sets; from two on, bb has the pairs between different draws only
    balanced: bool = False  # the weights of all pairs sum to zero
    symmetric_weights: bool = False
    nonnegative: bool = False  # the total is a squared norm, which rounding must not take under zero
    float32_total: bool = False
    grad_a: bool = False
    grad_b: bool = False
    gradient_only: bool = False  # the total is not used, and may hold anything
    keep_distances: bool = False
    ridge: float = 0.0

    def scales(self, n: int, m: int) -> tuple[float, float, float]:
        """The factors of the blocks AA, BB and AB; 0 for those that are left out."""
        if self.draws > 1:
            return 1.0, 1 / (self.draws * (self.draws - 1)), -2 / self.draws
        aa, bb, ab = _SCALES[self.blocks]
        if not self.average:
            return aa, bb, ab
        left_out = not self.self_pairs
        return aa and aa / (n * (n - left_out)), bb and bb / (m * (m - left_out)), ab / (n * m)

    def each_block(self, n: int, m: int) -> list[Block]:
        aa, bb, ab = self.scales(n, m)
        draws = range(1, self.draws + 1)
        blocks = [Block(0, 0, AA, aa), Block(1, 1, BB, bb if self.draws == 1 else 0)]
        blocks += [Block(0, draw, AB, ab) for draw in draws]
        blocks += [Block(left, right, BB, 2 * bb) for left, right in itertools.combinations(draws, 2)]
        return [block for block in blocks if block.scale]

    def parts(self, a: Tensor, b: Tensor) -> list[Tensor]:
        return [a] if self.blocks == "own" else [a, *b.chunk(self.draws, 1)]

    def weight_sum(self, n: int, m: int) -> float | None:
        """Of all pairs, if it is known without looking at the weights."""
        if self.balanced:
            return 0.0
        if self.weights != "Uniform":
            return None
        aa, bb, ab = self.scales(n, m)
        left_out = not self.self_pairs
        return aa * n * (n - left_out) + bb * m * (m - left_out) + ab * n * m


_SCALES = {"all": (1.0, 1.0, -2.0), "own": (1.0, 0.0, 0.0), "cross": (0.0, 0.0, 1.0)}


class PairSumResult(NamedTuple):
    total: Tensor  # (batch, bandwidths) if `per_bandwidth`, and else (batch, 1)
    grad_a: Tensor | None
    grad_b: Tensor | None
    rates: Tensor | None  # if the task had a rule or constants


class MatrixResult(NamedTuple):
    values: Tensor
    distances: Tensor | None  # if the task asked to keep them
    rates: Tensor | None


class DependenceResult(NamedTuple):
    total: Tensor
    grad_x: Tensor | None
    grad_y: Tensor | None


def no_spread(rule: str) -> str:
    return f"all rows are equal: give a bandwidth, or data whose {rule} distance is not zero"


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
