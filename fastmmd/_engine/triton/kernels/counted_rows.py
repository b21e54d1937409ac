"""The rows that a bandwidth from the data comes from: all, or those whose weight is not zero.

`row_weights` is None, or the (batch, rows) weights of `a` and of `b`.
"""

import triton
import triton.language as tl

from .layout import Sets, constant

AT_ONCE = constant(128)


@triton.jit
def is_counted(row_weights: tl.tuple, sets: Sets, problem: tl.tensor, rows: tl.tensor) -> tl.tensor:
    counted = rows < sets.count
    if row_weights is not None:
        in_a = row_weights[0] + problem * sets.n + rows
        in_b = row_weights[1] + problem * (sets.count - sets.n) + (rows - sets.n)
        counted = tl.load(tl.where(rows < sets.n, in_a, in_b), counted, 0.0) != 0
    return counted


@triton.jit
def counted_before(row_weights: tl.tuple, sets: Sets, problem: tl.tensor, stop: tl.tensor) -> tl.tensor:
    count = stop
    if row_weights is not None:
        counts = tl.zeros((AT_ONCE,), tl.int32)
        for start in range(0, stop, AT_ONCE):
            rows = start + tl.arange(0, AT_ONCE)
            counts += (is_counted(row_weights, sets, problem, rows) & (rows < stop)).to(tl.int32)
        count = tl.sum(counts, 0)
    return count


@triton.jit
def rows_of_rank(row_weights: tl.tuple, sets: Sets, problem: tl.tensor, ranks: tl.tensor) -> tl.tensor:
    """By their places among the counted rows of both sets. A rank beyond those gives the last row."""
    rows = ranks
    if row_weights is not None:
        rows, before = tl.zeros_like(ranks), tl.zeros((), tl.int32)
        for start in range(0, sets.count, AT_ONCE):
            counted = is_counted(row_weights, sets, problem, start + tl.arange(0, AT_ONCE)).to(tl.int32)
            passed = (before + tl.cumsum(counted, 0))[None, :] <= ranks[:, None]
            rows += tl.sum(passed.to(tl.int32), 1)
            before += tl.sum(counted, 0)
    return tl.minimum(rows, sets.count - 1)
