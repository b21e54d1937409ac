"""Distances from products of residuals on tensor cores, and the direct differences that near pairs take.

PRODUCTS says how two float32 tiles are multiplied: as "halves", the high and low float16 parts of each
number, which keep 22 bits in three products; as "high" parts alone, which is tf32's precision; or in plain
"float32", where Triton has no tensor cores. Tensor cores round their sums toward zero, so each product is a
short one that starts from zero, and ordinary additions gather them. So no bound rests on a long sum's order.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ... import tolerances
from .anchors import ANCHOR, COLUMN_OFFSETS, ROW_OFFSETS, Anchored, line_of
from .layout import Sets, constant

NEAR_PAIR = constant(tolerances.NEAR_PAIR_TENSOR_CORES)
NEAR_PAIR_FLOAT64 = constant(tolerances.NEAR_PAIR_FLOAT64)
STEP = constant(16)  # features at a time, for near pairs


class Partials(NamedTuple):
    """Each split's share of the gradient of `rows` consecutive rows, for `gather` to add up."""

    pointer: Any  # (batch, splits, rows, features)
    row_sums: Any  # (batch, splits, 1 + ANCHORS, rows): Σ_j C_ij over all columns, then over each anchor's
    first_row: Any
    rows: Any
    splits: Any


@triton.jit
def partial_pointers(
    partials: Partials, sets: Sets, problem: tl.tensor, split: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    place = (problem * partials.splits + split) * partials.rows + (rows - partials.first_row)
    return partials.pointer + place * sets.features


@triton.jit
def product_of_halves(left: tl.tuple, right: tl.tuple, PRODUCTS: tl.constexpr) -> tl.tensor:
    if PRODUCTS == "halves":  # The small terms go first.
        product = tl.dot(left[0], right[0], tl.dot(left[1], right[0], tl.dot(left[0], right[1])))
    else:
        product = tl.dot(left[0], right[0], input_precision="ieee")
    return product


@triton.jit
def offsets_of(sets: Sets, anchored: Anchored, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """What takes the place of the sum of two norms, where there are several anchors."""
    across = ROW_OFFSETS + line_of(anchored, sets, ANCHOR, j).to(tl.int32)
    down = COLUMN_OFFSETS + line_of(anchored, sets, ANCHOR, i).to(tl.int32)
    return line_of(anchored, sets, across, i) + line_of(anchored, sets, down, j)


@triton.jit
def distances_of(offsets: tl.tensor, products: tl.tensor) -> tl.tensor:
    return tl.maximum(offsets - 2 * products, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def near_share(norms: tl.tensor, harmless_norms: tl.tensor) -> tl.tensor:
    """A pair is near if its t is under the sum of its rows' shares. A smooth kernel that is far wider than
    the rows' norms does not notice the pair's rounding."""
    return norms * tl.where(2 * norms > harmless_norms, NEAR_PAIR, NEAR_PAIR_FLOAT64)


@triton.jit
def paired_distances(sets: Sets, own_ptr: tl.tensor, other_ptr: tl.tensor, paired: tl.tensor) -> tl.tensor:
    """(rows, 1): the squared distance of each row from one other."""
    squares = tl.zeros((paired.shape[0], STEP), tl.float32)
    for start in range(0, sets.features, STEP):
        k = start + tl.arange(0, STEP)[None, :]
        inside = paired & (k < sets.features)
        steps = tl.load(own_ptr + k, inside, 0.0) - tl.load(other_ptr + k, inside, 0.0)
        squares += steps * steps
    return tl.sum(squares, 1, keep_dims=True)
