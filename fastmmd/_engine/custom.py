"""A user's own profile, on tiles of the engine's float64 squared distances. Autograd does the rest."""

from typing import Any

import torch
from torch import Tensor

from .derivatives import MATRIX, MULTIPLY
from .recompute import summed
from .task import AB, DISTANCE, Task, spans, tile_pairs
from .tiles import tile_side
from .weights import PairWeights


def matrix(task: Task, a: Tensor, b: Tensor, rates: Tensor) -> Tensor:
    """In float64."""
    distances = Task(DISTANCE, task.options, blocks=task.blocks)
    return task.profile.evaluate(MATRIX(distances, (a.double(), b.double(), rates)), rates)


def pair_sum(task: Task, a: Tensor, b: Tensor, rates: Tensor, weights: PairWeights) -> Tensor:
    kind = type(weights)

    def tile_sum(
        profiles: Any, tile: Any, a: Tensor, b: Tensor, rates: Tensor, *fields: Any
    ) -> tuple[Tensor]:
        (block, rows, columns), parts = tile, task.parts(a, b)
        own = block.left == block.right
        diagonal = own and rows == columns
        tile_task = task._replace(profile=profiles[0], blocks="own" if diagonal else "cross")
        values = matrix(tile_task, parts[block.left][:, rows], parts[block.right][:, columns], rates)
        if diagonal and not task.has_self_pairs(block.kind):
            values = values.triu(1) + values.tril(-1)
        dense = kind(*fields).block(block.kind).tile(rows, columns, symmetric=block.kind != AB).dense()
        total = (values if dense is None else values * dense).sum((1, 2))
        return (total * block.scale * (2 if own and not diagonal else 1),)

    pieces = [spans(part.shape[1], tile_side(a)) for part in task.parts(a, b)]
    tiles = [
        (block, rows, columns)
        for block in task.each_block(a.shape[1], b.shape[1])
        for rows, columns in tile_pairs(pieces[block.left], pieces[block.right], block.left == block.right)
    ]
    return summed(tile_sum, tiles, [task.profile], a.double(), b.double(), rates, *weights)[0]


def product(task: Task, a: Tensor, b: Tensor, rates: Tensor, vectors: Tensor) -> Tensor:
    def tile_product(
        profiles: Any, tile: Any, a: Tensor, b: Tensor, rates: Tensor, vectors: Tensor
    ) -> tuple[Tensor]:
        rows, columns = tile
        values = matrix(task._replace(profile=profiles[0]), a[:, rows], b[:, columns], rates)
        strip = MULTIPLY(task._replace(profile=DISTANCE), (values, vectors[:, columns]))
        return (torch.nn.functional.pad(strip, (0, 0, rows.start, a.shape[1] - rows.stop)),)

    tiles = list(tile_pairs(spans(a.shape[1], tile_side(a)), spans(b.shape[1], tile_side(a)), False))
    return summed(tile_product, tiles, [task.profile], a, b, rates, vectors.double())[0]
