"""The launches of a batch of problems under one kernel, for each way of forming t. Nothing here sees a value."""

import functools
import math
from typing import Any, NamedTuple

import torch

from .. import tolerances
from ..operands import Operand, sizes_of
from ..task import Profile, Task, spans
from . import spread
from .anchors import ANCHORS, CHUNK, LINES, Anchored, anchors_kernel, pack_kernel
from .direct_sweeps import few_rows_sweep_kernel, short_rows_sweep_kernel
from .finish import Float64Sweep, finish_kernel
from .formulas import TERMS, Formula, Rates
from .layout import INTERPRETED, Batch, Numbers, Window, constant
from .matrices import DirectMatrix, differences_kernel, products_kernel
from .pairs import CHECKS, Grid, Pairs, Sums, Weights
from .product_sweep import gather_kernel, product_sweep_kernel
from .products import Partials
from .program import Builder, Float64, ceil_div
from .tile_shapes import Tiles, fitted, power_of_two

MULTIPROCESSORS = 128  # of a large GPU
TARGET_WARPS = 16 * MULTIPROCESSORS
MOST_SHORT_FEATURES, MOST_FUSED_FEATURES, MOST_TINY_ROWS = 8, 128, 8
MOST_SPLITS, MOST_FEATURE_SPLITS = 32, 8
TURN = 128  # columns, where nothing asks for another length
PANEL_BYTES, HALVES_BYTES, PARTIAL_BYTES, FLOAT64_BYTES = 100 << 20, 96 << 20, 32 << 20, 64 << 20


def formula_of(
    profile: Profile, bandwidths: int, outputs: int = 1, mixed: bool = False, centred: bool = False
) -> Formula:
    exponent = int(profile.exponent) if profile.exponent.is_integer() else profile.exponent
    fields = profile.formula, exponent, profile.offset, profile.order, profile.squared
    traits = profile.traits.radial, profile.traits.bounded
    return Formula(*map(constant, (*fields, *traits, bandwidths, outputs, mixed, centred)))


def products_for(builder: Builder, task: Task) -> str:
    """Triton uses no tensor cores before sm_80. A capability of 0 is the interpreter's."""
    if 0 < builder.request.facts.capability < 80:
        return "float32"
    return "halves" if task.precision == "float32" else "high"


def window_of(pointer: Any, rows: range, columns: range, splits: int = 1, most_splits: int = 1) -> Window:
    mirrored = constant(rows == columns)
    return Window(
        pointer, rows.start, len(rows), columns.start, len(columns), splits, constant(most_splits), mirrored
    )


def tiles_in(window: Window, side: int) -> int:
    down, across = ceil_div(window.rows, side), ceil_div(window.columns, side)
    return down * (down + 1) // 2 if window.mirrored else down * across


class Panel(NamedTuple):
    """The rows that one launch sweeps, by their numbers through all parts, and the columns that they need."""

    rows: range
    columns: range


class Problem:
    """Float64 throughout, by direct differences. The subclasses sweep in float32 first."""

    def __init__(
        self, builder: Builder, task: Task, a: Operand, b: Operand, given_rates: Operand,
        gradients: tuple[Operand | None, Operand | None] = (None, None), mix: Operand | None = None, centred: bool = False,
    ) -> None:  # fmt: skip
        self.builder, self.task, self.given_rates, self.mix = builder, task, given_rates, builder.buffer(mix)
        _, self.n, self.m, self.features = sizes_of(task, a, b)
        self.draws, self.part_rows = 0 if task.blocks == "own" else task.draws, self.m // task.draws
        self.all_rows = range(self.n + self.draws * self.part_rows)
        self.learning = range(0 if task.grad_a else self.n, len(self.all_rows) if task.grad_b else self.n)
        self.swept = self.learning if task.gradient_only else self.all_rows
        self.dtype = a.dtype
        self.sharers = 6 if builder.request.operation == "dependence" else 1  # of each budget of memory
        aligned = a.aligned and b.aligned and self.features % 4 == 0
        width = 4 if aligned else 1
        sets = builder.buffer(a, aligned), builder.buffer(b, aligned)
        self.batch = Batch(*sets, self.n, self.part_rows, self.draws, self.features // width, constant(width))
        wanted = [builder.buffer(gradient, aligned) for gradient in gradients if gradient]
        self.gradients = (wanted[0], wanted[-1]) if wanted else None  # One stands in for a missing one.
        self.outputs = given_rates.shape[1] if task.per_bandwidth else 1
        self.formula = formula_of(
            task.profile, given_rates.shape[1] // self.outputs, self.outputs, mix is not None, centred
        )
        self.whole: Window | None = None  # t of all pairs, once it is stored

    def _fitted(self, name: str) -> Tiles:
        return fitted(self.builder.tiles[name], len(self.all_rows), self.features)

    # Bandwidths, and whatever else comes before the pairs.

    def prepare(
        self,
        resolved: Operand | None,
        may_shift: bool,
        conditions: "DirectMatrix | None" = None,
        whole: bool = False,
    ) -> None:
        """Afterwards the facts and the rates are on the device, and so are the `conditions`' gram matrix and, with
        `whole`, t."""
        task, profile, builder, count = self.task, self.task.profile, self.builder, self.given_rates.shape[1]
        resolved_ptr = builder.buffer(resolved) or builder.allocate(count, dtype=torch.float64)
        self.facts, self.rates = (
            builder.allocate(self.outputs * int(TERMS) + 2 * count),
            Numbers(None, resolved_ptr),
        )
        harmless = tolerances.HARMLESS / tolerances.NEAR_TENSOR_CORES / max(1.0, abs(profile.exponent))
        harmless *= profile.traits.bounded and profile.traits.smooth
        given = builder.numbers(self.given_rates)
        rates = Rates(given, self.mix, resolved_ptr, self.facts, int(may_shift), profile.flat_below, harmless)
        self._start(None if task.rule else rates, conditions, whole or task.rule == "median")
        if task.rule:
            with builder.temporary():
                (self._find_variance if task.rule == "mean" else self._find_median)(rates)

    def _start(self, rates: Rates | None, conditions: DirectMatrix | None, whole: bool) -> None:
        if whole:
            self.whole = self._room_for_whole()
        self._launch_differences(rates, self.whole and self.direct_matrix(self.whole), conditions)

    def _room_for_whole(self) -> Window:
        rows = self.all_rows
        return window_of(self.builder.allocate(len(rows), len(rows), dtype=self.dtype), rows, rows)

    def _find_variance(self, rates: Rates) -> None:
        builder, tiles, last = self.builder, self.builder.tiles["moments"], self.builder.tiles["variance"]
        chunks = ceil_div(self.features, tiles.features)
        splits = min(self._splits(chunks, tiles), ceil_div(len(self.all_rows), 8 * tiles.rows))
        shared = {
            "batch": self.batch,
            "moments_ptr": builder.allocate(splits, 2, self.features, dtype=torch.float64),
            "splits": splits,
        }
        builder.launch(
            spread.moments_kernel,
            tiles,
            chunks * splits,
            **shared,
            chunks=chunks,
            ROWS=tiles.rows,
            FEATURES=tiles.features,
        )
        builder.launch(
            spread.variance_kernel,
            last,
            1,
            **shared,
            formula=self.formula,
            rates=rates,
            FEATURES=last.features,
        )

    def _find_median(self, rates: Rates) -> None:
        builder, tiles, passes = self.builder, self.builder.tiles["median"], self.dtype.itemsize
        programs = min(
            int(spread.MOST_PROGRAMS),
            ceil_div(len(self.all_rows), tiles.rows),
            ceil_div(4 * MULTIPROCESSORS, builder.batch),
        )
        shared = {
            "records_ptr": builder.allocate(passes, programs, int(spread.RECORD), dtype=torch.int32),
            "beyond_ptr": builder.allocate(programs, dtype=torch.int32 if passes == 4 else torch.int64),
            "programs": programs,
            "PASSES": passes,
            "LARGEST": 0x7F800000 if passes == 4 else int(Float64(math.inf)),
        }
        for done in range(passes):
            builder.launch(
                spread.count_kernel,
                tiles,
                programs,
                **shared,
                stored=self.whole,
                passes=done,
                COLUMNS=tiles.columns,
            )
        builder.launch(
            spread.median_kernel, tiles, 1, **shared, batch=self.batch, formula=self.formula, rates=rates
        )

    # Matrices.

    def fill(self, window: Window, kernel: bool = False, known: Window | None = None) -> Window:
        """With t, or with the `kernel`."""
        # Short dot products have tails so heavy that the largest entries' rounding shows beside the mean entry.
        in_float64 = type(self) is Problem or (not self.task.profile.radial and self.features < 8)
        facts, rates = (
            (None, None) if not kernel else (None, self.rates) if in_float64 else (self.facts, None)
        )
        self._launch_differences(
            None, self.direct_matrix(window, rates)._replace(facts_ptr=facts, known=known), None
        )
        return window

    def arguments(self, panel: Panel) -> Window:
        """A window that holds a panel's t."""
        return self.whole or self.fill(
            window_of(self.builder.allocate(len(panel.rows), len(panel.columns)), *panel)
        )

    def direct_matrix(
        self, window: Window, rates: Numbers | None = None, tiles: Tiles | None = None
    ) -> DirectMatrix:
        tiles = tiles or self._difference_tiles()
        steps = ceil_div(self.features, tiles.features * window.splits)
        programs = tiles_in(window, tiles.rows) * window.splits
        return DirectMatrix(self.batch, self.formula, None, rates, window, None, steps, programs)

    def _difference_tiles(self) -> Tiles:
        if len(self.all_rows) <= MOST_TINY_ROWS:
            return self.builder.tiles["tiny differences"]
        return self._fitted(
            "short differences" if self.features <= MOST_SHORT_FEATURES else "long differences"
        )

    def _launch_differences(
        self, rates: Rates | None, matrix: DirectMatrix | None, conditions: DirectMatrix | None
    ) -> None:
        programs = (rates is not None) + sum(each.programs for each in (matrix, conditions) if each)
        tiles, of_conditions = self._difference_tiles(), self.builder.tiles["conditions"]
        if programs:
            self.builder.launch(
                differences_kernel, tiles, programs, batch=rates and self.batch, formula=rates and self.formula, rates=rates,
                matrix=matrix, conditions=conditions, programs=programs, SIDE=tiles.rows, STEP=tiles.features,
                CONDITION_SIDE=of_conditions.rows, CONDITION_STEP=of_conditions.features,
            )  # fmt: skip

    # Sweeps.

    def block_of(self, row: int, height: int) -> int:
        """The number of the block that starts at a row, or at the end of a part."""
        if row <= self.n:
            return ceil_div(row, height)
        draw, local = divmod(row - self.n, self.part_rows)
        return ceil_div(self.n, height) + draw * ceil_div(self.part_rows, height) + ceil_div(local, height)

    def _blocks(self, rows: range, height: int) -> range:
        return range(self.block_of(rows.start, height), self.block_of(max(rows.start, rows.stop), height))

    def _splits(self, programs: int, tiles: Tiles) -> int:
        """By how much each problem's programs are to be multiplied, to fill the device."""
        return min(MOST_SPLITS, ceil_div(TARGET_WARPS, self.builder.batch * programs * tiles.warps))

    def _pairs(self, turn: int) -> Pairs:
        task, (aa, bb, ab) = self.task, self.task.scales(self.n, self.m)
        scales = Float64(aa), Float64(bb), Float64(ab / 2)
        return Pairs(scales, constant(task.self_pairs), int(task.grad_a), int(task.grad_b), turn)

    def float64_tiles(self) -> Tiles:
        return self._fitted("float64 short" if self.features <= MOST_SHORT_FEATURES else "float64 long")

    def finish(
        self, weights: Weights, sums: Sums | None, total: Any, centring: Any = None, side: int = 0
    ) -> None:
        """The total from the float32 `sums`, and the float64 sweep wherever it may be needed."""
        builder, tiles, guarded = self.builder, self.float64_tiles(), self.task.precision == "float32"
        blocks, redo = self._blocks(self.swept, tiles.rows), None
        programs = (
            min(len(blocks), ceil_div(2 * MULTIPROCESSORS, builder.batch)) if guarded or sums is None else 0
        )
        if self.gradients:
            programs = min(
                programs, max(1, FLOAT64_BYTES // (builder.batch * tiles.rows * self.features * 8))
            )
        width = (
            4 if self.features <= MOST_SHORT_FEATURES else min(128, 512 // tiles.rows)
        )  # of a gradient's tile
        width = power_of_two(self.features) if INTERPRETED else width
        with builder.temporary():
            if programs:
                room = functools.partial(builder.allocate, programs, dtype=torch.float64)
                for_gradient = [self.gradients and room(tiles.rows, count) for count in (TURN, self.features)]
                redo = Float64Sweep(
                    self.rates,
                    self.mix,
                    self.gradients,
                    room(self.outputs),
                    room(self.outputs, tiles.rows, tiles.columns),
                    *for_gradient,
                )
            if redo or total.pointer:
                builder.launch(
                    finish_kernel, tiles, max(1, programs), self.outputs, batch=self.batch, formula=self.formula,
                    facts_ptr=self.facts, pairs=self._pairs(TURN), weights=weights,
                    grid=Grid(max(1, programs), blocks.start, len(blocks), 0, 0, 1, 0), sums=sums, total=total, redo=redo,
                    centring=centring, SIDE=side, GATED=centring is not None and type(self) is not Problem,
                    ROWS=tiles.rows, COLUMNS=tiles.columns, STEP=tiles.features,
                    FEATURES=width,
                )  # fmt: skip


class Float32Problem(Problem):
    """A sweep is planned over its panels with `begin_sweep`, and each panel is then launched with `sweep`."""

    tiles: Tiles
    turn = TURN
    anchored: Anchored | None = None
    gathers = True  # The splits' gradients go through `Partials`.

    def most_panel_rows(self) -> int:
        return max(1, PARTIAL_BYTES // (4 * (self.features + 1 + int(ANCHORS))) // 256) * 256

    def panels(self) -> list[Panel]:
        return [Panel(rows, self.all_rows) for rows in self._cut(self.swept, self.most_panel_rows())]

    def _cut(self, rows: range, most: int) -> list[range]:
        """Near-equal stretches of whole blocks."""
        height, blocks = self.tiles.rows, self._blocks(rows, self.tiles.rows)
        first_of_b, each = ceil_div(self.n, height), ceil_div(self.part_rows, height)

        def row_of(block: int) -> int:
            draw, local = divmod(block - first_of_b, each)
            return block * height if block < first_of_b else self.n + draw * self.part_rows + local * height

        pieces = [blocks[span] for span in spans(len(blocks), max(1, most // height))]
        return [range(row_of(piece.start), row_of(piece.stop)) for piece in pieces]

    def _learning_in(self, rows: range) -> range:
        start = max(rows.start, self.learning.start)
        return range(start, max(start, min(rows.stop, self.learning.stop)))

    def _chunks(self) -> int:
        return 1

    def _row_tiles(self) -> Tiles:
        tiles = self.builder.tiles["rows" if self.features <= MOST_FUSED_FEATURES else "long rows"]
        return tiles._replace(features=min(tiles.features, max(16, power_of_two(self.features))))

    def begin_sweep(self, panels: list[Panel]) -> Sums:
        """Lays out the programs and their slots."""
        builder, height, self.grids, slots, gradient_slots = self.builder, self.tiles.rows, {}, 0, 0
        for panel in panels:
            learning_rows = self._learning_in(panel.rows)
            blocks, learning = self._blocks(panel.rows, height), self._blocks(learning_rows, height)
            unsplit = len(blocks) + len(learning) * (self._chunks() - 1)
            splits = min(self._splits(unsplit, self.tiles), ceil_div(max(self.n, self.part_rows), self.turn))
            splits = min(splits, max(1, self.most_panel_rows() // max(1, len(learning_rows))))
            grid = Grid(
                unsplit * splits, blocks.start, len(blocks), learning.start, len(learning), splits, slots
            )
            self.grids[panel] = grid, gradient_slots
            slots += len(blocks) * splits
            gradient_slots += (
                ceil_div(len(learning_rows), self._row_tiles().rows) if self.gathers else grid.programs
            )
        totals, checks = (
            builder.allocate(self.outputs, slots, dtype=torch.float64),
            builder.allocate(self.outputs, slots, int(CHECKS)),
        )
        self.sums = Sums(
            totals, checks, slots, self.gradients and builder.allocate(gradient_slots, 2), gradient_slots
        )
        return self.sums

    def sweep(self, panel: Panel, weights: Weights, stored: Window | None = None) -> None:
        """`stored` is the panel's t, if the caller has it."""
        builder, tiles, (grid, first_slot), learning = (
            self.builder,
            self.tiles,
            self.grids[panel],
            self._learning_in(panel.rows),
        )
        shared = {
            **{
                "batch": self.batch,
                "formula": self.formula,
                "facts_ptr": self.facts,
                "pairs": self._pairs(self.turn),
            },
            **{
                "weights": weights,
                "grid": grid,
                "sums": self.sums,
                "ROWS": tiles.rows,
                "COLUMNS": tiles.columns,
            },
        }
        with builder.temporary():
            partials = None
            if learning and self.gathers:
                room = [
                    builder.allocate(grid.splits, len(learning), width)
                    for width in (self.features, 1 + int(ANCHORS))
                ]
                partials = Partials(room[0], room[1], learning.start, len(learning), grid.splits)
            self._launch_sweep(panel, stored, partials, shared)
            if partials:
                rows = self._row_tiles()
                programs = ceil_div(len(learning), rows.rows)
                builder.launch(
                    gather_kernel, rows, programs, batch=self.batch, formula=formula_of(self.task.profile.identity(), 1),
                    anchored=self.anchored, partials=partials, sums=self.sums, gradients=self.gradients,
                    first_slot=first_slot, programs=programs, ROWS=rows.rows, FEATURES=rows.features,
                )  # fmt: skip

    def _launch_sweep(
        self, panel: Panel, stored: Window | None, partials: Partials | None, shared: dict[str, Any]
    ) -> None:
        """`shared` has the arguments that every sweep takes."""
        raise NotImplementedError


class ShortRows(Float32Problem):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.tiles = self._fitted("sweep short")
        self.gathers = max(self.n, self.part_rows) > self.turn

    def _launch_sweep(
        self, panel: Panel, stored: Window | None, partials: Partials | None, shared: dict[str, Any]
    ) -> None:
        batch = self.batch._replace(vectors=constant(self.features), vector_width=constant(1))
        self.builder.launch(
            short_rows_sweep_kernel, self.tiles, shared["grid"].programs, self.outputs, **shared | {"batch": batch},
            gradients=None if self.gathers else self.gradients, partials=partials, FEATURES=self.features,
        )  # fmt: skip


class FewRows(Float32Problem):
    """It fills the device by splitting the features: in the distances, and again in the gradient."""

    gathers = False

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.tiles = self._fitted(
            "sweep tiny" if max(self.n, self.part_rows) <= MOST_TINY_ROWS else "sweep few rows"
        )
        self.tiles = self.tiles._replace(
            features=min(self.tiles.features, max(32, power_of_two(self.features)))
        )

    def panels(self) -> list[Panel]:
        return [Panel(self.swept, self.all_rows)]

    def float64_tiles(self) -> Tiles:
        return self._fitted("float64 few rows")

    def _room_for_whole(self) -> Window:
        rows, tiles = self.all_rows, self._difference_tiles()
        splits = self._splits(tiles_in(window_of(None, rows, rows), tiles.rows), tiles)
        splits = min(splits, MOST_FEATURE_SPLITS, ceil_div(self.features, 8 * tiles.features))
        return window_of(
            self.builder.allocate(splits, len(rows), len(rows)), rows, rows, splits, MOST_FEATURE_SPLITS
        )

    def _span(self) -> int:
        """How many tiles of features a program takes."""
        learning = max(1, len(self._blocks(self.learning, self.tiles.rows)))
        return ceil_div(ceil_div(self.features, self.tiles.features), self._splits(learning, self.tiles))

    def _chunks(self) -> int:
        return ceil_div(self.features, self.tiles.features * self._span())

    def _launch_sweep(
        self, panel: Panel, stored: Window | None, partials: Partials | None, shared: dict[str, Any]
    ) -> None:
        tiles, programs = self.tiles, shared["grid"].programs
        part_room = ceil_div(max(self.n, self.part_rows), tiles.columns) * tiles.columns
        room = self.gradients and self.builder.allocate(programs, 1 + self.draws, part_room, tiles.rows)
        self.builder.launch(
            few_rows_sweep_kernel, tiles, programs, self.outputs, **shared, gradients=self.gradients, stored=self.whole,
            coefficients_ptr=room, part_room=part_room, span=self._span(), FEATURES=tiles.features,
        )  # fmt: skip


class Fused(Float32Problem):
    """Products of residuals, with no t in memory."""

    anchored: Anchored

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.products = products_for(self.builder, self.task)
        self.tiles = self._sweep_tiles()
        # The features are packed a slab at a time, in whole tiles.
        self.half = torch.float32 if self.products == "float32" else torch.float16
        fitting = (
            HALVES_BYTES
            // self.sharers
            // (2 * self.half.itemsize * len(self.all_rows) * self.tiles.features)
        )
        self.slabs = spans(ceil_div(self.features, self.tiles.features), max(1, fitting))
        self.packed: slice | None = None
        # The longest turn that still fills the device.
        programs = self.builder.batch * len(self._blocks(self.swept, self.tiles.rows)) * self._chunks()
        longest = max(self.n, self.part_rows) * programs // (2 * MULTIPROCESSORS)
        self.turn = max(self.tiles.columns, 64, min(256, power_of_two(longest + 1) // 2))

    def _sweep_tiles(self) -> Tiles:
        return self.builder.tiles[f"sweep {max(32, power_of_two(self.features))}"]

    def _chunks(self) -> int:
        return self.slabs[0].stop

    def _start(self, rates: Rates | None, conditions: DirectMatrix | None, whole: bool) -> None:
        builder, tiles, count = self.builder, self.builder.tiles["anchors"], len(self.all_rows)
        self._launch_differences(None, None, conditions)
        points, lines = builder.allocate(int(ANCHORS), self.features), builder.allocate(int(LINES), count)
        halves = builder.allocate(count, 2, self._chunks() * self.tiles.features, dtype=self.half)
        self.anchored = Anchored(builder.allocate(dtype=torch.int32), points, lines, halves, 0, 0)
        chunks = ceil_div(self.features, tiles.features)
        self.gaps = {"gaps_ptr": builder.allocate(chunks, int(ANCHORS), int(ANCHORS)), "chunks": chunks}
        builder.launch(
            anchors_kernel, tiles, chunks, batch=self.batch, formula=self.formula, rates=rates, anchored=self.anchored,
            **self.gaps, FEATURES=tiles.features,
        )  # fmt: skip
        if whole:
            self.whole = self.fill(self._room_for_whole())

    def _pack(self, slab: slice) -> None:
        if slab == self.packed:
            return
        rows, each = self._row_tiles(), self.tiles.features // int(CHUNK)
        programs, assigned, self.packed = (
            ceil_div(len(self.all_rows), rows.rows),
            self.packed is not None,
            slab,
        )
        self.anchored = self.anchored._replace(
            first_chunk=slab.start * each, chunks=(slab.stop - slab.start) * each
        )
        self.builder.launch(
            pack_kernel, rows, programs, batch=self.batch, anchored=self.anchored, **self.gaps, programs=programs,
            assigned=int(assigned), ROWS=rows.rows, FEATURES=rows.features,
        )  # fmt: skip

    def fill(self, window: Window, kernel: bool = False, known: Window | None = None) -> Window:
        if known or (kernel and not self.task.profile.radial and self.features < 8):
            return super().fill(window, kernel, known)
        large = self.builder.tiles["products"]
        fills = self.builder.batch * tiles_in(window, large.rows) >= MULTIPROCESSORS
        tiles = large if fills else self.builder.tiles["small products"]
        programs = tiles_in(window, tiles.rows)
        for slab in self.slabs:
            self._pack(slab)
            self.builder.launch(
                products_kernel, tiles, programs, batch=self.batch,
                formula=self.formula if kernel else formula_of(self.task.profile.identity(), 1),
                facts_ptr=self.facts if kernel else None, anchored=self.anchored, window=window, programs=programs,
                SIDE=tiles.rows, STEP=min(tiles.features, self.tiles.features), PRODUCTS=self.products,
            )  # fmt: skip
        return window

    def _launch_sweep(
        self, panel: Panel, stored: Window | None, partials: Partials | None, shared: dict[str, Any]
    ) -> None:
        grid = shared["grid"]
        for slab in reversed(self.slabs if partials else self.slabs[:1]):  # The last is still packed.
            self._pack(slab)
            programs = grid.splits * (grid.blocks + grid.learning_blocks * (slab.stop - slab.start - 1))
            self.builder.launch(
                product_sweep_kernel, self.tiles, programs, self.outputs, **shared | {"grid": grid._replace(programs=programs)},
                anchored=self.anchored, stored=stored or self.whole, partials=partials, FEATURES=self.tiles.features,
                PRODUCTS=self.products,
            )  # fmt: skip


class Tiled(Fused):
    """Products of residuals, with t stored a panel at a time, for rows too long to hold in registers."""

    def _sweep_tiles(self) -> Tiles:
        return self.builder.tiles[
            "sweep without tensor cores" if self.products == "float32" else "sweep stored"
        ]

    def panels(self) -> list[Panel]:
        """One square panel forms each pair once. Otherwise a set's rows meet the columns that `turn_of` gives them."""
        task, count, scales = self.task, len(self.all_rows), self.task.scales(self.n, self.m)
        fits = 4 * count * count <= PANEL_BYTES and len(self.learning) <= self.most_panel_rows()
        if fits and task.blocks != "cross":
            return [Panel(self.swept, self.all_rows)]
        panels, sets, learns = [], (range(self.n), range(self.n, count)), (task.grad_a, task.grad_b)
        for side, own in enumerate(sets):
            meets_other = sets[1] and (learns[side] or (side == 0 and not learns[1]))
            if not own or (task.gradient_only and not learns[side]) or not (scales[side] or meets_other):
                continue
            wanted = [each for each, needed in ((own, scales[side]), (sets[1 - side], meets_other)) if needed]
            first, stop = min(each.start for each in wanted), max(each.stop for each in wanted)
            for rows in self._cut(own, min(self.most_panel_rows(), PANEL_BYTES // (4 * (stop - first)))):
                skipped = max(first, rows.start - self.turn) if scales[side] and not learns[side] else first
                panels.append(Panel(rows, range(skipped, stop)))
        return panels

    def _launch_sweep(
        self, panel: Panel, stored: Window | None, partials: Partials | None, shared: dict[str, Any]
    ) -> None:
        super()._launch_sweep(panel, stored or self.arguments(panel), partials, shared)
