"""A user's own profile, applied to tiles of the engine's float64 squared distances. Autograd does the
rest."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .derivatives import MATRIX, MULTIPLY, MultiplyInputs, SetInputs, total_of
from .task import AB, Task, spans, tile_pairs
from .tiles import tile_side
from .torch_compat import is_differentiated
from .weights import BlockWeights, PairWeights


def matrix(task: Task, a: Tensor, b: Tensor, rates: Tensor) -> Tensor:
    """In float64."""
    distances = Task(task.profile.identity(), task.backend, task.precision, task.blocks)
    return task.profile.evaluate(MATRIX(distances, SetInputs(a.double(), b.double(), rates)), rates)


def recomputed(tile: Callable[..., Any], tiles: int) -> Callable[..., Any]:
    """`tile`, formed again for its gradient and not kept. `torch.func` does not allow that."""
    if tiles > 1 and torch.is_grad_enabled() and (torch.compiler.is_compiling() or not is_differentiated()):
        return partial(checkpoint, tile, use_reentrant=False, preserve_rng_state=False)
    return tile


def pair_sum(task: Task, a: Tensor, b: Tensor, rates: Tensor, weights: PairWeights) -> Tensor:
    def tile(left: Tensor, right: Tensor, tile_weights: BlockWeights, diagonal: bool) -> Tensor:
        values = matrix(task._replace(blocks="own" if diagonal else "cross"), left, right, rates)
        if diagonal and not task.self_pairs:
            values = values.triu(1) + values.tril(-1)
        dense = tile_weights.dense()
        return (values if dense is None else values * dense).sum((1, 2))

    parts, side, terms = task.parts(a.double(), b.double()), tile_side(a), []
    summed = recomputed(tile, len(spans(max(a.shape[1], b.shape[1]), side)))
    for block in task.each_block(a.shape[1], b.shape[1]):
        left, right, own = parts[block.left], parts[block.right], block.left == block.right
        for rows, columns in tile_pairs(spans(left.shape[1], side), spans(right.shape[1], side), own):
            tile_weights = weights.block(block.kind).tile(rows, columns, symmetric=block.kind != AB)
            total = summed(left[:, rows], right[:, columns], tile_weights, own and rows == columns)
            terms.append(total * block.scale * (2 if own and rows != columns else 1))
    return total_of(terms).unsqueeze(1)


def product(task: Task, a: Tensor, b: Tensor, rates: Tensor, vectors: Tensor) -> Tensor:
    def tile(left: Tensor, right: Tensor, part: Tensor) -> Tensor:
        return MULTIPLY(plain, MultiplyInputs(matrix(task, left, right, rates), part.double()))

    plain, side = task._replace(profile=task.profile.identity()), tile_side(a)
    rows, columns = spans(a.shape[1], side), spans(b.shape[1], side)
    multiplied = recomputed(tile, len(rows) * len(columns))
    strips = [total_of([multiplied(a[:, i], b[:, j], vectors[:, j]) for j in columns]) for i in rows]
    return torch.cat(strips, 1)
