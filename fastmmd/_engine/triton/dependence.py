"""HSIC's launches. A side's gradient is its own route's pair sum, under the weights that centring gives."""

from collections.abc import Sequence
from typing import Any

import torch

from ..task import EXACT_MEDIAN_ROWS, LINEAR, spans
from .kernels.centring import CRITERIA, Centring, Gram, centre_kernel, centred_weights_kernel
from .kernels.layout import Window, constant
from .kernels.pairs import Sums
from .problem import NO_TOTAL, NO_WEIGHTS, Operands, Panel, Problem, symmetric_weights, window_of
from .program import Builder, ceil_div
from .sweeps import HSIC_SHARE, PANEL_BYTES
from .tile_shapes import Tiles

MOST_WHOLE_ROWS = EXACT_MEDIAN_ROWS  # With more, t is formed a panel at a time, again for each pass.
PANEL_STEP = 128  # rows; whole blocks of every sweep


def add_launches(builder: Builder, kinds: Sequence[type[Problem]]) -> None:
    _, task, inputs, outputs = builder.request[:4]
    kinds = (Problem, Problem) if Problem in kinds else kinds
    x = Operands(inputs.a, inputs.a, inputs.rates, outputs.rates, outputs.grad_a)
    y = Operands(inputs.b, inputs.b, inputs.y_rates, outputs.y_rates, outputs.grad_b)
    sides = [
        kind(builder, side_task, operands, centred=side_task.profile == LINEAR)
        for kind, side_task, operands in zip(kinds, task.sides(), (x, y), strict=True)
    ]
    for side in sides:
        side.prepare(may_shift=True, whole=side.in_float32 and side.n <= MOST_WHOLE_ROWS)
    criteria = builder.allocate(int(CRITERIA), dtype=torch.float64)
    sums = _in_float32(builder, sides, criteria) if sides[0].in_float32 else None
    if sums is None or task.options.precision == "float32":
        tiles = max((side.float64_tiles() for side in sides), key=lambda tiles: tiles.features)
        passes = _Passes(builder, sides, criteria, tiles, torch.float64)
        centring = passes.centring([None, None])
        for level in range(2):
            passes.launch(centring, level, sides[0].all_rows, sums)
        for index, side in enumerate(sides):
            if side.gradients:
                side.finish(NO_WEIGHTS, None, NO_TOTAL, centring, index)


def _in_float32(builder: Builder, sides: Sequence[Any], criteria: Any) -> tuple[Sums | None, ...]:
    """Returns the sums of each side's sweep."""
    n, all_rows, tiles = sides[0].n, sides[0].all_rows, builder.tiles["centre"]
    height = max(1, int(PANEL_BYTES * HSIC_SHARE / (4 * n * PANEL_STEP))) * PANEL_STEP
    height = min(height, *(side.most_panel_rows() for side in sides))
    panels = [Panel(all_rows[span], all_rows) for span in spans(n, height, PANEL_STEP)]
    sums = tuple(side.begin_sweep(panels) if side.gradients else None for side in sides)
    passes = _Passes(builder, sides, criteria, tiles, torch.float32)
    for level in range(2):
        for panel in [Panel(all_rows, all_rows)] if sides[0].whole else panels:
            with builder.temporary():
                passes.launch(passes.centring([side.arguments(panel) for side in sides]), level, panel.rows)
    for panel in panels if any(sums) else ():
        with builder.temporary():
            stored = [side.arguments(panel) for side in sides]
            windows = tuple(each and window_of(builder.allocate(len(panel.rows), n), *panel) for each in sums)
            programs = ceil_div(len(panel.rows), tiles.rows)
            builder.launch(
                centred_weights_kernel, tiles, programs, centring=passes.centring(stored), windows=windows
            )
            for side, t, window in zip(sides, stored, windows, strict=True):
                if window:
                    side.sweep(panel, symmetric_weights(window.pointer, panel.rows), t)
    return sums


class _Passes:
    """The two passes of `centre_kernel`, in one precision."""

    def __init__(
        self, builder: Builder, sides: Sequence[Problem], criteria: Any, tiles: Tiles, dtype: torch.dtype
    ) -> None:
        self.builder, self.sides, self.criteria, self.tiles = builder, sides, criteria, tiles
        blocks = ceil_div(sides[0].n, tiles.rows)
        self.effects = [builder.allocate(2, side.n, dtype=dtype) for side in sides]
        self.shares = builder.allocate(blocks, 4, dtype=torch.float64)
        wide = dtype == torch.float64
        self.room = builder.allocate(blocks, tiles.rows, tiles.columns, dtype=dtype) if wide else None

    def centring(self, stored: Sequence[Window | None]) -> Centring:
        grams = tuple(
            Gram(side.batch, side.formula, side.params, side.rates, window, effects)
            for side, window, effects in zip(self.sides, stored, self.effects, strict=True)
        )
        task = self.builder.request.task
        return Centring(grams, self.criteria, int(not task.self_pairs), constant(task.normalised))

    def launch(self, centring: Centring, level: int, rows: range, guarded_sums: Any = None) -> None:
        _, task, _, outputs = self.builder.request[:4]
        self.builder.launch(
            centre_kernel,
            self.tiles,
            ceil_div(len(rows), self.tiles.rows),
            centring=centring,
            guarded_sums=guarded_sums,
            shares_ptr=self.shares,
            tiles_ptr=self.room,
            total_ptr=self.builder.buffer(outputs.total),
            first_block=rows.start // self.tiles.rows,
            needs_grad=int(task.grad_a or task.grad_b),
            LEVEL=level,
        )
