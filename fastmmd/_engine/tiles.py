"""Work on a route's gram matrix a tile at a time, in linear memory and without derivatives."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .plans import run
from .recorder import tracked
from .task import DISTANCE, Task, is_custom, spans, tile_pairs
from .weights import BlockWeights

CPU_TILE_BYTES, GPU_TILE_BYTES = 4 << 20, 64 << 20
FUSED_TILE_SIDE = 8192  # for a route that keeps no tile; between such tiles, a progress bar moves


def tile_side(rows: Tensor) -> int:
    entries = (CPU_TILE_BYTES if rows.is_cpu else GPU_TILE_BYTES) // rows.element_size() // rows.shape[0]
    return max(64, int(math.sqrt(entries)))


def matrix(task: Task, inputs: Sequence[Any]) -> Sequence[Any]:
    """Routes know a kernel's value and slope. Higher orders and users' profiles are applied here, to t."""
    if not is_custom(task.profile) and task.profile.order <= 1:
        return run("matrix", task, inputs)
    a, b, rates = inputs[:3]
    return task.profile.evaluate(arguments(task, a, b), rates), None, None


def arguments(task: Task, a: Tensor, b: Tensor) -> Tensor:
    """Each pair's t."""
    identity = Task(task.profile.identity(), task.options, blocks=task.blocks)
    return run("matrix", identity, (a, b, (1.0,)))[0]


def multiplied(task: Task, left: Tensor, right: Tensor) -> Tensor:
    return run("multiply", Task(DISTANCE, task.options), (left, right))[0]


def each_tile(
    task: Task, a: Tensor, b: Tensor, upper: bool = False, side: int | None = None
) -> Iterator[tuple[slice, slice, Task]]:
    """Each tile's rows, its columns, and its task, whose blocks are "own" on the diagonal of a set."""
    side = side or tile_side(a)
    for rows, columns in tracked(
        list(tile_pairs(spans(a.shape[1], side, 16), spans(b.shape[1], side, 16), upper))
    ):
        yield rows, columns, task if rows == columns else task._replace(blocks="cross")


def gram_tile(task: Task, a: Tensor, b: Tensor, rates: Tensor, distances: Tensor | None = None) -> Tensor:
    values = matrix(task, (a, b, rates, distances))[0]
    if task.blocks == "own" and not task.self_pairs:
        values.diagonal(dim1=1, dim2=2).mul_(0)  # keeps the NaN that marks a non-finite row
    return values


def product(
    task: Task,
    a: Tensor,
    b: Tensor,
    rates: Tensor,
    vectors: Tensor,
    factors: tuple[Tensor, Tensor] | None,
    mask: BlockWeights,
) -> Tensor:
    weighted = factors is not None or any(part is not None for part in mask) or not task.self_pairs
    if not weighted and (result := _fused_product(task, a, b, rates, vectors)) is not None:
        return result
    result = a.new_zeros(*a.shape[:2], vectors.shape[2])
    for rows, columns, tile_task in each_tile(task, a, b):
        values = gram_tile(tile_task, a[:, rows], b[:, columns], rates)
        if (kept := mask.tile(rows, columns).dense()) is not None:
            values *= kept
        if factors is not None:
            values *= multiplied(task, factors[0][:, rows], factors[1][:, columns].mT)
        result[:, rows] += multiplied(task, values, vectors[:, columns])
    return result


def _fused_product(task: Task, a: Tensor, b: Tensor, rates: Tensor, vectors: Tensor) -> Tensor | None:
    """None if no route has it. A GPU takes tiles, so that their packed rows fit its workspace."""
    if is_custom(task.profile) or task.profile.order:
        return None
    task, result = Task(task.profile, task.options, task.blocks), None
    side = max(a.shape[1], b.shape[1]) if a.is_cpu else FUSED_TILE_SIDE
    for rows, columns, tile_task in each_tile(task, a, b, side=side):
        if (
            part := run("product", tile_task, (a[:, rows], b[:, columns], rates, vectors[:, columns]))
        ) is None:
            return None
        if side >= max(a.shape[1], b.shape[1]):
            return part[0]
        result = a.new_zeros(*a.shape[:2], vectors.shape[2]) if result is None else result
        result[:, rows] += part[0]
    return result


def margins(task: Task, a: Tensor, b: Tensor, rates: Tensor) -> tuple[Tensor, Tensor]:
    """The float64 sums of the gram matrix's rows and of its columns."""

    def by_route(tile_task: Task, *operands: Tensor) -> Any:
        return None if is_custom(task.profile) else run("margins", tile_task, operands)

    own = task.blocks == "own"
    row_sums = rates.new_zeros(a.shape[:2])
    column_sums = row_sums if own else rates.new_zeros(b.shape[:2])
    fused = by_route(task, a[:, :1], b[:, :1], rates) is not None
    for rows, columns, tile_task in each_tile(task, a, b, own, FUSED_TILE_SIDE if fused else None):
        if fused:
            down, across = by_route(tile_task, a[:, rows], b[:, columns], rates)
        else:
            values = gram_tile(tile_task, a[:, rows], b[:, columns], rates)
            down, across = (values.sum(axis, dtype=torch.float64) for axis in (2, 1))
        row_sums[:, rows] += down
        if tile_task.blocks != "own":
            column_sums[:, columns] += across
    return row_sums, column_sums
