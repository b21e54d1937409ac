"""What a route is asked to compute, apart from all values.

A kernel is Σ φ(rate · t) over its bandwidths, where t is a pair's squared distance or dot product, and a rate
is a constant over σ².
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ..kernels import _CustomProfile
from ..kernels import _Profile as Profile

AA, BB, AB = range(3)
EXACT_MEDIAN_ROWS = 4096  # A route takes a median over all pairs, so it is given no more rows than this.
# The "scale" rule looks at this many rows of each set. Bandwidths are blind to distances beyond these two,
# and are then moved by the power of two that brings a typical distance nearest to the third.
SCALE_ROWS = 16
BLIND_BELOW, BLIND_ABOVE, TYPICAL_DISTANCE = 0.05, 192.0, 32.0
DISTANCE = Profile("squared_distance")
LINEAR = Profile("polynomial", 1.0)


def is_custom(profile: object) -> bool:
    return type(profile) is _CustomProfile


class Options(NamedTuple):
    backend: str = "auto"
    precision: str = "float32"


class Block(NamedTuple):
    """The pairs between two parts. Part 0 is `a`, and the later parts are the draws in `b`."""

    left: int
    right: int
    kind: int  # AA, BB or AB. All but AB see only the symmetric part of a dense W.
    scale: float


class Task(NamedTuple):
    """All that a call asks for. With its operands' shapes and types, it is the key of a plan.
    It holds no bandwidth and no ridge, so a schedule for those makes no new plans."""

    profile: Profile
    options: Options
    # "cross" is ab, "own" is aa with b the same set, and "all" is aa + bb − 2 ab. "score" is half of "all",
    # for an `a` of one row, which always meets itself.
    blocks: str = "cross"
    # "mean", "median" or "scale": the rates are to be divided by the square of that spread of the rows. Rows
    # whose `RankOne` weight is zero do not count, and a spread of zero counts as 1.
    rule: str = ""
    batch_dims: int = 1  # The sets are (*batch, rows, *features), and the result starts with `batch` too.

    # How the pairs count.
    weights: str = "Uniform"  # the name of their type
    average: bool = False  # divide each block by its number of pairs
    self_pairs: bool = True
    draws: int = 1  # b stacks this many sets; from two on, bb has the pairs between different draws only
    draws_first: bool = False  # of a "score": b and its gradient are (rows, *batch, *features)
    balanced: bool = False  # the weights of all pairs sum to zero
    symmetric_weights: bool = False

    # What is wanted.
    per_bandwidth: bool = False
    nonnegative: bool = False  # the total is a squared norm, which rounding must not take under zero
    float32_total: bool = False
    grad_a: bool = False
    grad_b: bool = False
    gradient_only: bool = False  # the total is not used, and may hold anything
    keep_distances: bool = False

    # The second kernel: that of cmmd's conditions, or of hsic's other side.
    y_profile: Profile = DISTANCE
    y_rule: str = ""
    normalised: bool = False  # CKA in place of HSIC
    well_conditioned: bool = False  # so that a solve may refine a float32 factor

    def scales(self, n: int, m: int) -> tuple[float, float, float]:
        """The factors of the blocks AA, BB and AB; 0 for those that are left out."""
        if self.draws > 1:
            return 1.0, 1 / (self.draws * (self.draws - 1)), -2 / self.draws
        aa, bb, ab = _SCALES[self.blocks]
        if not self.average:
            return aa, bb, ab
        within_a, within_b = n - (not self.has_self_pairs(AA)), m - (not self.self_pairs)
        return aa and aa / (n * within_a), bb and bb / (m * within_b), ab / (n * m)

    def has_self_pairs(self, kind: int) -> bool:
        return self.self_pairs or (kind == AA and self.blocks == "score")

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

    def sides(self) -> tuple["Task", "Task"]:
        """Of HSIC: for each side, the pair sum that has its gradient, given the centred weights."""
        shared = self._replace(blocks="own", weights="Shared", symmetric_weights=True, gradient_only=True)
        return (
            shared._replace(grad_b=False),
            shared._replace(profile=self.y_profile, rule=self.y_rule, grad_a=self.grad_b, grad_b=False),
        )


_SCALES = {
    "all": (1.0, 1.0, -2.0),
    "score": (0.5, 0.5, -1.0),
    "own": (1.0, 0.0, 0.0),
    "cross": (0.0, 0.0, 1.0),
}


def singular(ridge: float) -> str:
    return (
        f"ridge={ridge:g} is too small for these conditions: K + ridge·I is singular in float64; "
        "use a larger ridge"
    )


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
