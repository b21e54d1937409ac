"""Pair weights inside a kernel. Their kind is a run-time value, so one compiled kernel serves all."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import PairSum

UNIFORM, ROW_WEIGHTS, GROUPED, DENSE = (tl.constexpr(kind) for kind in range(4))


class Weights(NamedTuple):
    """Tensors that the kind does not use are stand-ins of the right type."""

    kind: int
    rows: tuple[Tensor, Tensor]
    groups: tuple[Tensor, Tensor]
    dense: tuple[Tensor, Tensor, Tensor]


def weights_of(task: PairSum) -> Weights:
    a, labels = task.sets[0], task.gammas.view(torch.int64)
    kind = DENSE if task.dense else GROUPED if task.groups else ROW_WEIGHTS if task.row_weights else UNIFORM
    return Weights(
        kind.value, task.row_weights or (a, a), task.groups or (labels, labels), task.dense or (a, a, a)
    )


@triton.jit
def pair_weights(
    row_weights_ptr: tl.tensor, column_weights_ptr: tl.tensor, row_groups_ptr: tl.tensor,
    column_groups_ptr: tl.tensor, dense_ptr: tl.tensor, kind: tl.tensor,
    problem: tl.tensor, rows: tl.tensor, columns: tl.tensor, n: tl.tensor, m: tl.tensor,
    symmetric: tl.tensor, transposed: tl.tensor, self_pairs: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """w at broadcastable `rows` and `columns`, 0 outside the block. A `transposed` dense matrix is m × n."""
    # Flags go through `where`: Triton 3.9's interpreter rejects a mask that has a scalar comparison in it.
    left_out = tl.where((symmetric != 0) & (self_pairs == 0), rows, -1)
    inside = (rows < n) & (columns < m) & (columns != left_out)
    weights = inside.to(dense_ptr.dtype.element_ty)
    a_rows = problem.to(tl.int64) * n + tl.minimum(rows, n - 1)
    b_rows = problem.to(tl.int64) * m + tl.minimum(columns, m - 1)
    if kind == DENSE:
        straight = a_rows * m + columns
        flipped = b_rows * n + rows
        weights = tl.load(dense_ptr + tl.where(transposed != 0, flipped, straight), inside, 0.0)
        if symmetric != 0:
            weights = 0.5 * (weights + tl.load(dense_ptr + flipped, inside, 0.0))
    elif kind != UNIFORM:
        weights *= tl.load(row_weights_ptr + a_rows) * tl.load(column_weights_ptr + b_rows)
        if kind == GROUPED:
            weights = tl.where(
                tl.load(row_groups_ptr + a_rows) == tl.load(column_groups_ptr + b_rows), weights, 0.0
            )
    return weights
