"""Tiles of squared distances, shared by every kernel."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import robust_centre

# ‖a‖² + ‖b‖² − 2ab errs by rounding times the norms, so a pair closer than this share of them is redone.
NEAR = tl.constexpr(0.1)


class Rows(NamedTuple):
    """A set as `distance_tile` takes it. The direct variants read the original rows alone."""

    original: Tensor
    centred: Tensor
    norms: Tensor


def prepare(a: Tensor, b: Tensor, variant: str) -> tuple[Rows, Rows]:
    if variant != "dot":
        return Rows(a, a, a), Rows(b, b, b)
    centre = robust_centre(a)

    def centred(rows: Tensor) -> Rows:
        moved = rows - centre
        return Rows(rows, moved, torch.linalg.vector_norm(moved, dim=2).square_())

    first = centred(a)
    return first, first if b is a else centred(b)


@triton.jit
def clamped_rows(problem: tl.tensor, indices: tl.tensor, count: tl.tensor) -> tl.tensor:
    """64-bit row numbers over all problems. Padding repeats the last row, so loads need no row mask."""
    return problem.to(tl.int64) * count + tl.minimum(indices, count - 1)


@triton.jit
def direct_distances(
    a_ptr: tl.tensor, b_ptr: tl.tensor, a_rows: tl.tensor, b_rows: tl.tensor,
    features: tl.tensor, start: tl.tensor, stop: tl.tensor, FEATURES: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Σ (a − b)² over the features from `start` to `stop`."""
    squares = tl.zeros((a_rows.shape[0], b_rows.shape[0], FEATURES), DTYPE)
    for first in range(start, stop, FEATURES):
        feature = first + tl.arange(0, FEATURES)[None, None, :]
        a = tl.load(a_ptr + a_rows[:, None, None] * features + feature, feature < stop, 0.0)
        b = tl.load(b_ptr + b_rows[None, :, None] * features + feature, feature < stop, 0.0)
        difference = a.to(DTYPE) - b.to(DTYPE)
        squares += difference * difference
    return tl.sum(squares, 2)


@triton.jit
def distance_tile(
    a_ptr: tl.tensor, a_centred_ptr: tl.tensor, a_norms_ptr: tl.tensor,
    b_ptr: tl.tensor, b_centred_ptr: tl.tensor, b_norms_ptr: tl.tensor,
    problem: tl.tensor, rows: tl.tensor, columns: tl.tensor, n: tl.tensor, m: tl.tensor, features: tl.tensor,
    same_set: tl.tensor, FEATURES: tl.constexpr, DOT: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """(rows, columns) squared distances, accurate relative to themselves."""
    a_rows, b_rows = clamped_rows(problem, rows, n), clamped_rows(problem, columns, m)
    if DOT:
        products = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
        for first in range(0, features, FEATURES):
            feature = first + tl.arange(0, FEATURES)[None, :]
            a = tl.load(a_centred_ptr + a_rows[:, None] * features + feature, feature < features, 0.0)
            b = tl.load(b_centred_ptr + b_rows[:, None] * features + feature, feature < features, 0.0)
            products = tl.dot(a, tl.trans(b), products, input_precision=PRECISION)
        norms = tl.load(a_norms_ptr + a_rows)[:, None] + tl.load(b_norms_ptr + b_rows)[None, :]
        distances = norms - 2 * products
        itself = (same_set != 0) & (rows[:, None] == columns[None, :])
        # Comparisons with NaN are false, so rows whose norms overflow are redone too.
        trusted = tl.where(itself, norms < 3e38, distances > norms * NEAR)
        trusted |= (rows[:, None] >= n) | (columns[None, :] >= m)
        distances = tl.where(itself, 0.0, distances)
        pending = tl.where(tl.min(trusted.to(tl.int32), 1) == 0, rows, n)
        row = tl.min(pending, 0)
        while row < n:  # Near pairs are rare in most data, so they are redone a row at a time.
            exact = row_distances(
                a_ptr + clamped_rows(problem, row, n) * features, b_ptr, b_rows, features, FEATURES
            )
            distances = tl.where(rows[:, None] == row, exact[None, :], distances)
            row = tl.min(tl.where(pending > row, pending, n), 0)
    else:
        distances = direct_distances(
            a_ptr, b_ptr, a_rows, b_rows, features, 0, features, FEATURES, a_ptr.dtype.element_ty
        )
    return distances


@triton.jit
def row_distances(
    row_ptr: tl.tensor, b_ptr: tl.tensor, b_rows: tl.tensor, features: tl.tensor, FEATURES: tl.constexpr
) -> tl.tensor:
    squares = tl.zeros((b_rows.shape[0], FEATURES), tl.float32)
    for first in range(0, features, FEATURES):
        feature = first + tl.arange(0, FEATURES)[None, :]
        b = tl.load(b_ptr + b_rows[:, None] * features + feature, feature < features, 0.0)
        difference = tl.load(row_ptr + feature, feature < features, 0.0) - b
        squares += difference * difference
    return tl.sum(squares, 1)


@triton.jit
def gaussian(distances: tl.tensor, gamma: tl.tensor) -> tl.tensor:
    """exp(−γ d²) in the type of `distances`, for a float64 γ."""
    if distances.dtype == tl.float64:
        values = tl.exp(-gamma * distances)
    else:  # An infinite factor would turn a zero distance into NaN.
        factor = tl.where(gamma > 1e38, 1e38, gamma * 1.4426950408889634)
        values = tl.exp2(-factor.to(tl.float32) * distances)
    return values


@triton.jit
def pulls(
    ptr: tl.tensor,
    rows: tl.tensor,
    own: tl.tensor,
    coefficients: tl.tensor,
    feature: tl.tensor,
    features: tl.tensor,
) -> tl.tensor:
    """C_ij (z_i − z_j) as (rows, columns, features), given `own` = z_i and the row numbers of z_j."""
    other = tl.load(ptr + rows[None, :, None] * features + feature, feature < features, 0.0)
    return coefficients[:, :, None] * (own - other.to(own.dtype))
