"""The Triton routes, and the tiled algorithm's steps on a card."""

import functools
import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .. import tolerances
from ..anchors import Panel
from ..plan import Device, tuning
from ..steps import CompiledSteps, Tile, TileSums, harmless_exponent
from ..tasks import BlockWeights, SmallRoute, Sums
from ..tiled import Tiled
from . import few_rows, halves, launch, redo, solve, step
from .formulas import constants
from .launch import Launcher, ceil_div
from .pairs import weight_arguments

WORKSPACE = 220_000_000  # bytes


def route(name: str, device: Device) -> Any:
    if device.kind != "cuda" and not launch.INTERPRETED:
        raise ValueError(
            f"backend='triton' needs CUDA tensors, got tensors on {device.kind}; use backend='torch', "
            "or set TRITON_INTERPRET=1 before Triton is imported to run the kernels slowly on CPU"
        )
    launcher = Launcher(device)
    if name == "triton-few-rows":
        return SmallRoute(functools.partial(few_rows.pair_sum, launcher))
    if name == "triton-solve":
        return SimpleNamespace(solve=functools.partial(solve.solve, launcher))
    return Tiled(TritonSteps(launcher, tuning(device, True).side, name))


class TritonSteps(CompiledSteps):
    may_read = False

    def __init__(self, launcher: Launcher, side: int, name: str) -> None:
        super().__init__(side)
        self.launcher, self.direct, self.halves = launcher, name == "triton-direct", name == "triton-halves"

    def panel_rows(self, features: int, dtype: torch.dtype) -> int:
        """The most for which two panels, the next one's parts and the tiles fit the workspace."""
        per_feature, per_pair = (46, 8) if self.halves else (20, 4)  # bytes
        fitting = (
            rows
            for rows in range(self.side, 255, -256)
            if rows * (per_feature * features + per_pair * rows) <= WORKSPACE
        )
        return next(fitting, min(self.side, 256))

    def prepare(self, panel: Panel) -> Panel:
        return halves.split(panel) if self.halves else panel

    def products(self, left: Panel, right: Panel, result: Tensor) -> Tensor:
        return halves.products(left, right) if self.halves else super().products(left, right, result)

    def redo(self, *arguments: Any) -> Sums:  # type: ignore[override]
        return redo.redo(self.launcher, *arguments)

    def fused_values(self, tile: Tile, target: Tensor) -> None:
        output = step.SLOPES if tile.profile.order else step.VALUES
        self._step(tile, BlockWeights(), output.value, target, [target] * 3, False)

    def fused_sums(self, tile: Tile, weights: BlockWeights, rows: bool, columns: bool) -> TileSums:
        a, b, gradient = tile.left.rows, tile.right.rows, rows or columns
        (down, across), channels = self._grid(tile), a.shape[2] if self.direct else 1
        totals = tile.rates.new_empty(len(a), down * across, 2)
        row_sums = a.new_empty(len(a), across, a.shape[1], channels) if gradient else a
        column_sums = a.new_empty(len(a), down, b.shape[1], channels) if columns else a
        output, target = (
            step.GRADIENT if gradient else step.TOTAL,
            a if tile.products is None else tile.products,
        )
        self._step(tile, weights, output.value, target, [totals, row_sums, column_sums], columns)
        if not gradient:
            return TileSums(totals[:, :, 0].sum(1))
        return TileSums(
            (both := totals.sum(1))[:, 0],
            both[:, 1],
            row_sums.sum(1, dtype=torch.float64),
            column_sums.sum(1, dtype=torch.float64) if columns else None,
        )

    def _entry(self, tile: Tile) -> str:
        return ("direct" if self.direct else "step") + " float64" * (tile.left.rows.dtype == torch.float64)

    def _grid(self, tile: Tile) -> tuple[int, int]:
        tiles = self.launcher.tiles(self._entry(tile))
        return ceil_div(tile.left.rows.shape[1], tiles.rows), ceil_div(
            tile.right.rows.shape[1], tiles.columns
        )

    def _step(
        self,
        tile: Tile,
        weights: BlockWeights,
        output: int,
        target: Tensor,
        sums: list[Tensor],
        both_sides: bool,
    ) -> None:
        left, right = tile.left, tile.right
        (problems, n, features), dtype = left.rows.shape, left.rows.dtype
        kind, pointers, strides = weight_arguments(weights, tile.rates)
        tensors = (
            *(left.rows, left.norms, left.anchors, left.row_offsets, left.scales),
            *(right.rows, right.norms, right.anchors, right.column_offsets, right.scales),
            *(
                *pointers,
                tile.rates.clamp(max=torch.finfo(dtype).max).to(dtype),
                tile.products,
                target,
                *sums,
            ),
        )
        self.launcher(
            step.step_kernel, self._entry(tile), problems * math.prod(self._grid(tile)),
            *(left.rows if tensor is None else tensor for tensor in tensors),
            n, right.rows.shape[1], features, tile.rates.shape[1],
            0 if left.row_offsets is None else left.row_offsets.shape[2],
            int(tile.diagonal), int(tile.self_pairs), int(both_sides), *strides[:2], *target.stride()[:2],
            DIRECT=self.direct, SCALED=self.halves, WEIGHTS=kind, OUTPUT=output,
            NEAR=tolerances.NEAR_HALVES if self.halves else tolerances.NEAR[dtype],
            HARMLESS=harmless_exponent(tile.profile, dtype), **constants(tile.profile),
        )  # fmt: skip
