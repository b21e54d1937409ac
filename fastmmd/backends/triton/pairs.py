"""What the kernels share: t by direct differences, and pair weights."""

import triton
import triton.language as tl
from torch import Tensor

from ..tasks import BlockWeights

UNIFORM, RANK_ONE, GROUPS, DENSE = (tl.constexpr(kind) for kind in range(4))


@triton.jit
def clamped_rows(problem: tl.tensor, indices: tl.tensor, count: tl.tensor) -> tl.tensor:
    """64-bit row numbers over all problems. Padding repeats the last row, so loads need no row mask."""
    return problem.to(tl.int64) * count + tl.minimum(indices, count - 1)


@triton.jit
def direct_arguments(
    a_ptr: tl.tensor, b_ptr: tl.tensor, a_rows: tl.tensor, b_rows: tl.tensor,
    features: tl.tensor, start: tl.tensor, stop: tl.tensor,
    FEATURES: tl.constexpr, DTYPE: tl.constexpr, RADIAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Σ (a − b)², or Σ a · b, over the features from `start` to `stop`."""
    terms = tl.zeros((a_rows.shape[0], b_rows.shape[0], FEATURES), DTYPE)
    for first in range(start, stop, FEATURES):
        feature = first + tl.arange(0, FEATURES)[None, None, :]
        a = tl.load(a_ptr + a_rows[:, None, None] * features + feature, feature < stop, 0.0).to(DTYPE)
        b = tl.load(b_ptr + b_rows[None, :, None] * features + feature, feature < stop, 0.0).to(DTYPE)
        terms += (a - b) * (a - b) if RADIAL else a * b
    return tl.sum(terms, 2)


@triton.jit
def pair_weights(
    left_ptr: tl.tensor, right_ptr: tl.tensor, left_groups_ptr: tl.tensor, right_groups_ptr: tl.tensor,
    problem: tl.tensor, rows: tl.tensor, columns: tl.tensor, n: tl.tensor, m: tl.tensor,
    problem_stride: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor,
    KIND: tl.constexpr, DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """w = factor_i · (high_ij + low_ij), 0 outside the block. Only the factors are float64.

    Equal weights round alike, which a value that cancels would show, so `low` keeps what `high` lost.
    """
    inside = (rows[:, None] < n) & (columns[None, :] < m)
    a_rows, b_rows = clamped_rows(problem, rows, n), clamped_rows(problem, columns, m)
    factors, given = tl.full(rows.shape, 1, tl.float64), tl.full((1, columns.shape[0]), 1, DTYPE)
    if KIND == DENSE:
        left_ptr += problem.to(tl.int64) * problem_stride + rows[:, None].to(tl.int64) * row_stride
        given = tl.load(left_ptr + columns[None, :].to(tl.int64) * column_stride, inside, 0.0)
    elif KIND != UNIFORM:
        factors, given = tl.load(left_ptr + a_rows), tl.load(right_ptr + b_rows)[None, :]
    if KIND == GROUPS:
        inside &= tl.load(left_groups_ptr + a_rows)[:, None] == tl.load(right_groups_ptr + b_rows)[None, :]
    high = given.to(DTYPE)
    return factors, tl.where(inside, high, 0.0), tl.where(inside, (given - high).to(DTYPE), 0.0)


def weight_arguments(
    weights: BlockWeights, unused: Tensor
) -> tuple[int, tuple[Tensor, ...], tuple[int, ...]]:
    """The kind, pointers and strides that `pair_weights` takes."""
    if weights.matrix is not None:
        return DENSE.value, (weights.matrix, unused, unused, unused), weights.matrix.stride()
    kind = UNIFORM if weights.left is None else RANK_ONE if weights.left_groups is None else GROUPS
    return kind.value, tuple(unused if part is None else part for part in weights[:4]), (0, 0, 0)
