"""What the kernels share: how rows are numbered, and where things lie in their buffers.

The rows of a problem are numbered through its parts: `a`, then each draw of `b`. A block of rows never
crosses from one part into the next, so that its scale and its weights have one source.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

INTERPRETED = bool(triton.knobs.runtime.interpret)


def constant(value: Any) -> Any:
    """A global that kernels may read. The interpreter cannot put a `constexpr` to the left of a tensor."""
    return value if INTERPRETED else tl.constexpr(value)


# How a tile gets its t: by differences; from float16 halves on tensor cores; from cuBLAS's products of the
# residuals; from an earlier launch; or from float64 products.
DIRECT, HALVES, PRODUCTS, GIVEN, FLOAT64 = (constant(mode) for mode in range(5))

ANCHORS = constant(16)
# The lines of `Buffers.rows`, each with a number for every row. The offsets have a line for each anchor.
NORM, CENTRE_DISTANCE, SCALE, ANCHOR, COLUMN_OFFSETS = (constant(line) for line in range(5))
ROW_OFFSETS, ROW_LINES = constant(20), constant(36)
# The entries of `Buffers.facts`. Each bandwidth's rate and factor follow from TERMS on.
ANCHOR_COUNT, SHIFT, FLAT, SLOPE_AT_ZERO, FLAT_BELOW, HARMLESS_NORMS, ALIKE_BELOW, TERMS = (
    constant(entry) for entry in range(8)
)
# What each program adds up for the total and its guard. SQUARES and GRADIENT have an entry for each set.
TOTAL, SIZE, WEIGHT, ALIKE, SELF, NOT_FINITE, TOO_LARGE, LARGE_ENOUGH = (
    constant(entry) for entry in range(8)
)
SQUARES, GRADIENT, SUMS = constant(8), constant(10), constant(16)


class Formula(NamedTuple):
    """A profile, as constants of the compiled code."""

    name: Any
    exponent: Any
    offset: Any
    order: Any
    squared: Any
    radial: Any
    bounded: Any


class Sets(NamedTuple):
    """Inside a program: one problem's rows."""

    a: Any
    b: Any
    n: Any
    part_rows: Any  # of each draw in `b`
    count: Any  # of all rows
    features: Any


class Buffers(NamedTuple):
    """What `prepare` writes. Each has the batch as its first axis."""

    rates: Any  # float64 (bandwidths)
    facts: Any  # float32
    points: Any  # (ANCHORS, features): the centre, then the other anchors
    rows: Any  # (ROW_LINES, rows)


@triton.jit
def sets_of(
    a: tl.tensor,
    b: tl.tensor,
    n: tl.tensor,
    part_rows: tl.tensor,
    draws: tl.tensor,
    features: tl.tensor,
    problem: tl.tensor,
) -> Sets:
    m = part_rows * draws
    return Sets(a + problem * n * features, b + problem * m * features, n, part_rows, n + m, features)


@triton.jit
def buffers_of(buffers: Buffers, sets: Sets, bandwidths: tl.tensor, problem: tl.tensor) -> Buffers:
    return Buffers(
        buffers.rates + problem * bandwidths,
        buffers.facts + problem * (TERMS + 2 * bandwidths),
        buffers.points + problem * ANCHORS * sets.features,
        buffers.rows + problem * ROW_LINES * sets.count,
    )


@triton.jit
def part_bounds(sets: Sets, part: tl.tensor) -> tuple:
    """The number of a part's first row, and how many it has."""
    return tl.where(part == 0, 0, sets.n + (part - 1) * sets.part_rows), tl.where(
        part == 0, sets.n, sets.part_rows
    )


@triton.jit
def locate_block(sets: Sets, block: tl.tensor, ROWS: tl.constexpr) -> tuple:
    """A block's part, and the place of its first row within that part."""
    later, each = block - tl.cdiv(sets.n, ROWS), tl.cdiv(sets.part_rows, ROWS)
    return tl.where(later < 0, 0, 1 + later // each), tl.where(later < 0, block, later % each) * ROWS


@triton.jit
def row_pointers(sets: Sets, rows: tl.tensor) -> tl.tensor:
    in_a = rows < sets.n
    return tl.where(in_a, sets.a, sets.b) + tl.where(in_a, rows, rows - sets.n).to(tl.int64) * sets.features


@triton.jit
def load_rows(pointers: tl.tensor, present: tl.tensor, k: tl.tensor, features: tl.tensor) -> tl.tensor:
    return tl.load(pointers[:, None] + k[None, :], present[:, None] & (k < features)[None, :], 0.0)


@triton.jit
def decoded(bits: tl.tensor) -> tl.tensor:
    """The float64 that `launch.encoded` passed."""
    return (bits & -2).to(tl.float64, bitcast=True)
