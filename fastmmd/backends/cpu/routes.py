"""The routes through the C++ loops. The packed fields follow the structs in loops/arguments.h."""

import functools
from struct import Struct
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .. import tolerances
from ..anchors import Panel
from ..plan import Device, tuning
from ..steps import CompiledSteps, Tile, TileSums, harmless_exponent
from ..tasks import BlockWeights, PairWeights, Profile, Shape, SmallRoute, Sums, Task
from ..tiled import Tiled
from . import library
from .products import CpuProducts

_PROFILE, _SETS, _WEIGHTS, _PANEL = Struct("24s2d3q"), Struct("9q"), Struct("8q"), Struct("4q")
_PAIR_SUM, _MATRIX, _STEP, _SOLVE = Struct("6d2q"), Struct("3q"), Struct("2d10q"), Struct("6qd")
_RESULTS = Struct("d4q")
_NO_WEIGHTS = bytes(_WEIGHTS.size)


def route(name: str, device: Device) -> Any:
    if name in ("cpu-tiled", "cpu-direct"):
        steps = LoopSteps(tuning(device, False).side)
        steps.direct = name == "cpu-direct"
        return Tiled(steps)
    if name == "cpu-solve":
        return SimpleNamespace(solve=solve)
    return SmallRoute(functools.partial(pair_sum, "paired" if name == "cpu-paired" else "pair_sum"), matrix)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@functools.lru_cache(256)
def _packed(profile: Profile) -> bytes:
    return _PROFILE.pack(profile.formula.encode(), *profile[1:], profile.radial)


def _problem(profile: Profile, shape: Shape, a: Tensor, b: Tensor, rates: Tensor) -> bytes:
    pointers = a.data_ptr(), b.data_ptr(), rates.data_ptr()
    return _packed(profile) + _SETS.pack(*pointers, *shape, rates.shape[1], a.dtype is torch.float64)


def _weights(weights: BlockWeights) -> bytes:
    left, _, _, _, dense = weights
    if dense is not None:
        strides = dense.stride()
        return _WEIGHTS.pack(
            0, 0, 0, 0, dense.data_ptr(), strides[0], strides[-2], dense.dtype is torch.float64
        )
    return _NO_WEIGHTS if left is None else _WEIGHTS.pack(*map(_address, weights), 0, 0, 0)


@functools.lru_cache(1024)
def _settings(task: Task, shape: Shape) -> bytes:
    share = 0 if task.precision == "tf32" else tolerances.FEW_ROWS_TERM_ERROR / tolerances.GRADIENT_BOUND
    limits = share, tolerances.DIAGONAL_MASS, tolerances.DIAGONAL_GRADIENT
    return _PAIR_SUM.pack(
        *task.scales(shape.n, shape.m), *limits, task.self_pairs, tolerances.averages_out(*shape[1:])
    )


def pair_sum(
    function: str,
    task: Task,
    shape: Shape,
    a: Tensor,
    b: Tensor,
    rates: Tensor,
    weights: PairWeights,
    total: Tensor,
    least: float,
) -> Sums | None:
    grad_a, grad_b = (
        torch.empty_like(a) if task.want_a else None,
        torch.empty_like(b) if task.want_b else None,
    )
    if not weights or weights[0] is weights[1] is weights[2]:
        blocks = _weights(weights.block(0)) * 3
    else:
        blocks = b"".join([_weights(weights.block(block)) for block in range(3)])
    results = _RESULTS.pack(
        least, total.dtype is torch.float64, total.data_ptr(), _address(grad_a), _address(grad_b)
    )
    done = library.call(
        function, _problem(task.profile, shape, a, b, rates) + blocks + _settings(task, shape) + results
    )
    return (total, grad_a, grad_b) if done else None


def matrix(task: Task, a: Tensor, b: Tensor, rates: Tensor) -> Tensor:
    result = a.new_empty((shape := Shape.of(a, b))[:3])
    settings = _MATRIX.pack(task.blocks == "own", tolerances.averages_out(*shape[1:]), result.data_ptr())
    library.call("matrix", _problem(task.profile, shape, a, b, rates) + settings)
    return result


def solve(task: Task, gram: Tensor, rhs: Tensor | None) -> Tensor:
    result = torch.empty_like(gram if rhs is None else rhs)
    library.call(
        "solve", _SOLVE.pack(gram.data_ptr(), _address(rhs), result.data_ptr(), *result.shape, task.ridge)
    )
    return result


class LoopSteps(CompiledSteps, CpuProducts):
    def fused_values(self, tile: Tile, target: Tensor) -> None:
        self._step(tile, BlockWeights(), target, None, None, None)

    def fused_sums(self, tile: Tile, weights: BlockWeights, rows: bool, columns: bool) -> TileSums:
        a, b = tile.left.rows, tile.right.rows
        channels, totals = a.shape[2] if self.direct else 1, tile.rates.new_empty(2, len(a))
        row_sums = totals.new_empty(*a.shape[:2], channels) if rows or columns else None
        column_sums = totals.new_empty(*b.shape[:2], channels) if columns else None
        self._step(tile, weights, tile.products if rows or columns else None, totals, row_sums, column_sums)
        return TileSums(totals[0], totals[1], row_sums, column_sums)

    def margins(self, tile: Tile, columns: bool) -> tuple[Tensor, Tensor | None]:
        if not tile.profile.traits.compiled:
            return super().margins(tile, columns)
        row_sums = tile.rates.new_empty(tile.left.rows.shape[:2])
        column_sums = tile.rates.new_empty(tile.right.rows.shape[:2]) if columns else None
        self._step(tile, BlockWeights(), None, None, row_sums, column_sums)
        return row_sums, column_sums

    def _step(self, tile: Tile, weights: BlockWeights, target: Tensor | None, *sums: Tensor | None) -> None:
        def panel(side: Panel) -> bytes:
            return _PANEL.pack(
                *map(_address, (side.norms, side.anchors, side.row_offsets, side.column_offsets))
            )

        a, offsets = tile.left.rows, tile.left.row_offsets
        settings = _STEP.pack(
            *(tolerances.NEAR[a.dtype], harmless_exponent(tile.profile, a.dtype)),
            *(0 if offsets is None else offsets.shape[2], tile.diagonal, tile.self_pairs),
            *(
                _address(tile.products),
                _address(target),
                *((0, 0) if target is None else target.stride()[:2]),
            ),
            *map(_address, sums),
        )
        problem = _problem(tile.profile, Shape.of(a, tile.right.rows), a, tile.right.rows, tile.rates)
        library.call("step", problem + panel(tile.left) + panel(tile.right) + _weights(weights) + settings)
