"""The launches of a batch of problems under one kernel, in float64 by direct differences.

sweeps.py adds the ways of sweeping in float32 first. Nothing here sees a value.
"""

import math
from typing import Any, NamedTuple

import torch

from .. import tolerances
from ..operands import Operand, sizes_of
from ..task import AA, Profile, Task
from .kernels import spread
from .kernels.centring import Centring
from .kernels.finish import Float64Sweep, Total, finish_kernel
from .kernels.formulas import TERMS, Formula, Rates
from .kernels.layout import INTERPRETED, Batch, Numbers, Window, constant
from .kernels.matrices import DirectMatrix, differences_kernel
from .kernels.pairs import Grid, Pairs, Sums, Sweep, Weights
from .program import Builder, Float64, ceil_div
from .tile_shapes import Tiles, fitted, power_of_two

MULTIPROCESSORS = 128  # of a large GPU
TARGET_WARPS, MOST_SPLITS = 16 * MULTIPROCESSORS, 32
MOST_SHORT_FEATURES, MOST_TINY_ROWS = 8, 8
STRIPE_WIDTH = 128  # columns, where nothing asks for another length
FLOAT64_BYTES = 64 << 20
NO_WEIGHTS = Weights(
    across=None, within=None, groups=None, dense=None, symmetric=constant(False), first_row=0, rows=0
)
NO_TOTAL = Total(pointer=None, weight_sum=Float64(0), whole=0, nonnegative=0)


class Operands(NamedTuple):
    a: Operand
    b: Operand
    rates: Operand
    resolved_rates: Operand | None = None
    grad_a: Operand | None = None
    grad_b: Operand | None = None
    bandwidth_weights: Operand | None = None


class Panel(NamedTuple):
    """The rows that one launch sweeps, by their numbers through all parts, and the columns that they need."""

    rows: range
    columns: range


def formula_of(
    profile: Profile, bandwidths: int = 1, outputs: int = 1, weighted: bool = False, centred: bool = False
) -> Formula:
    plain = Formula(
        name=profile.formula,
        exponent=int(profile.exponent) if profile.exponent.is_integer() else profile.exponent,
        offset=profile.offset,
        order=profile.order,
        squared=profile.squared,
        radial=profile.traits.radial,
        bounded=profile.traits.bounded,
        bandwidths=bandwidths,
        outputs=outputs,
        weighted=weighted,
        centred=centred,
    )
    return Formula._make(map(constant, plain))


def window_of(pointer: Any, rows: range, columns: range, splits: int = 1, most_splits: int = 1) -> Window:
    return Window(
        pointer,
        first_row=rows.start,
        rows=len(rows),
        first_column=columns.start,
        columns=len(columns),
        splits=splits,
        most_splits=constant(most_splits),
        mirrored=constant(rows == columns),
    )


def symmetric_weights(matrix: Any, rows: range) -> Weights:
    return NO_WEIGHTS._replace(
        dense=(matrix,) * 3, symmetric=constant(True), first_row=rows.start, rows=len(rows)
    )


def tiles_in(window: Window, side: int) -> int:
    down, across = ceil_div(window.rows, side), ceil_div(window.columns, side)
    return down * (down + 1) // 2 if window.mirrored else down * across


class Problem:
    in_float32 = False

    def __init__(self, builder: Builder, task: Task, operands: Operands, centred: bool = False) -> None:
        self.builder, self.task, self.operands = builder, task, operands
        a, b = operands.a, operands.b
        _, self.n, self.m, self.features = sizes_of(task, a, b)
        self.draws = 0 if task.blocks == "own" else task.draws
        self.part_rows = self.m // task.draws
        self.longest_part = max(self.n, self.part_rows)
        self.all_rows = range(self.n + self.draws * self.part_rows)
        self.grad_rows = range(0 if task.grad_a else self.n, len(self.all_rows) if task.grad_b else self.n)
        self.swept = self.grad_rows if task.gradient_only else self.all_rows

        aligned = a.aligned and b.aligned and self.features % 4 == 0
        width = 4 if aligned else 1

        self.batch = Batch(
            a=builder.buffer(a, aligned),
            b=builder.buffer(b, aligned, task.draws_first),
            n=self.n,
            part_rows=self.part_rows,
            draws=self.draws,
            vectors=self.features // width,
            vector_width=constant(width),
            problems=builder.whole_batch if task.draws_first else None,
        )
        grad_a = builder.buffer(operands.grad_a, aligned)
        grad_b = builder.buffer(operands.grad_b, aligned, task.draws_first)
        wanted = [each for each in (grad_a, grad_b) if each]
        self.gradients = (wanted[0], wanted[-1]) if wanted else None  # One stands in for a missing one.

        count = operands.rates.shape[1]
        self.outputs = count if task.per_bandwidth else 1
        self.formula = formula_of(
            task.profile, count // self.outputs, self.outputs, bool(operands.bandwidth_weights), centred
        )
        self.params = builder.allocate(self.outputs * int(TERMS) + 2 * count)
        resolved = builder.buffer(operands.resolved_rates) or builder.allocate(count, dtype=torch.float64)
        self.rates = Numbers(None, resolved)
        self.whole: Window | None = None  # t of all pairs, once it is stored
        self.row_weights: tuple[Any, ...] | None = None  # whose zeros mark the rows that a rule passes over

    def launch(self, kernel: Any, tiles: Tiles, programs: int, outputs: int = 1, /, **arguments: Any) -> None:
        """The kernel is given whichever of the problem's own structs it names."""
        own = {"batch": self.batch, "formula": self.formula, "params_ptr": self.params}
        own["row_weights"] = self.row_weights
        self.builder.launch(kernel, tiles, programs, outputs, **own | arguments)

    def fitted_tiles(self, name: str) -> Tiles:
        return fitted(self.builder.tiles[name], len(self.all_rows), self.features)

    def splits_to_fill(self, programs: int, tiles: Tiles) -> int:
        """By how much each problem's programs are to be multiplied, to fill the device."""
        return min(MOST_SPLITS, ceil_div(TARGET_WARPS, self.builder.batch * programs * tiles.warps))

    # Bandwidths, and whatever else comes before the pairs.

    def prepare(self, may_shift: bool, conditions: DirectMatrix | None = None, whole: bool = False) -> None:
        """Writes the parameters, the rates, the `conditions`' gram matrix, and with `whole` all of t."""
        builder, rule, profile = self.builder, self.task.rule, self.task.profile
        harmless = tolerances.HARMLESS / tolerances.NEAR_PAIR_TENSOR_CORES / max(1.0, abs(profile.exponent))
        rates = Rates(
            given=builder.numbers(self.operands.rates),
            bandwidth_weights_ptr=builder.buffer(self.operands.bandwidth_weights),
            resolved_ptr=self.rates.pointer,
            params_ptr=self.params,
            may_shift=int(may_shift),
            flat_below=profile.flat_below,
            harmless=harmless if profile.traits.bounded and profile.traits.smooth else 0.0,
            row_weights=self.row_weights if rule else None,
            scale_step=constant(self._scale_step() if rule == "scale" else 0),
        )
        if whole or rule == "median":
            self.whole = self.room_for_whole()
        measured = rule in ("mean", "median")
        self.start(None if measured else rates, conditions)
        if measured:
            with builder.temporary():
                (self._find_variance if rule == "mean" else self._find_median)(rates)

    def _scale_step(self) -> int:
        if INTERPRETED:
            return power_of_two(self.features)
        return (
            MOST_SHORT_FEATURES
            if self.features <= MOST_SHORT_FEATURES
            else 16 * self.difference_tiles().warps
        )

    def room_for_whole(self) -> Window:
        rows = self.all_rows
        return window_of(self.builder.allocate(len(rows), len(rows), dtype=self.operands.a.dtype), rows, rows)

    def start(self, rates: Rates | None, conditions: DirectMatrix | None) -> None:
        self.launch_differences(rates, self.whole and self.direct_matrix(self.whole), conditions)

    def _find_variance(self, rates: Rates) -> None:
        tiles = self.builder.tiles["moments"]
        chunks = ceil_div(self.features, tiles.features)
        splits = min(self.splits_to_fill(chunks, tiles), ceil_div(len(self.all_rows), 8 * tiles.rows))
        moments = self.builder.allocate(splits, 2, self.features, dtype=torch.float64)
        shared = {"moments_ptr": moments, "splits": splits}
        self.launch(spread.moments_kernel, tiles, chunks * splits, **shared, chunks=chunks)
        self.launch(spread.variance_kernel, self.builder.tiles["variance"], 1, **shared, rates=rates)

    def _find_median(self, rates: Rates) -> None:
        builder, tiles, passes = self.builder, self.builder.tiles["median"], self.operands.a.dtype.itemsize
        programs = min(ceil_div(len(self.all_rows), tiles.rows), ceil_div(4 * MULTIPROCESSORS, builder.batch))
        programs = min(programs, int(spread.MOST_PROGRAMS))
        shared = {
            "records_ptr": builder.allocate(passes, programs, int(spread.RECORD), dtype=torch.int32),
            "beyond_ptr": builder.allocate(programs, dtype=torch.int32 if passes == 4 else torch.int64),
            "programs": programs,
            "PASSES": passes,
            "LARGEST": 0x7F800000 if passes == 4 else int(Float64(math.inf)),
        }
        for done in range(passes):
            self.launch(spread.count_kernel, tiles, programs, **shared, stored=self.whole, passes=done)
        self.launch(spread.median_kernel, tiles, 1, **shared, rates=rates)

    # Matrices.

    def fill(self, window: Window, kernel: bool = False, distances: Window | None = None) -> None:
        """With t, or with the `kernel`, of the `distances` if they are given."""
        matrix = self.direct_matrix(window)._replace(distances=distances)
        if kernel and self.gram_needs_float64():
            matrix = matrix._replace(rates=self.rates)
        elif kernel:
            matrix = matrix._replace(params_ptr=self.params)
        self.launch_differences(None, matrix, None)

    def gram_needs_float64(self) -> bool:
        """Short dot products have tails so heavy that the largest entries' rounding shows beside the mean."""
        return not self.in_float32 or (not self.task.profile.radial and self.features < 8)

    def arguments(self, panel: Panel) -> Window:
        """A window that holds a panel's t."""
        if self.whole:
            return self.whole
        window = window_of(self.builder.allocate(len(panel.rows), len(panel.columns)), *panel)
        self.fill(window)
        return window

    def direct_matrix(self, window: Window, tiles: Tiles | None = None) -> DirectMatrix:
        tiles = tiles or self.difference_tiles()
        steps = ceil_div(self.features, tiles.features * window.splits)
        programs = tiles_in(window, tiles.rows) * window.splits
        return DirectMatrix(
            self.batch,
            self.formula,
            params_ptr=None,
            rates=None,
            window=window,
            distances=None,
            steps=steps,
            programs=programs,
        )

    def difference_tiles(self) -> Tiles:
        if len(self.all_rows) <= MOST_TINY_ROWS:
            return self.builder.tiles["tiny differences"]
        short = self.features <= MOST_SHORT_FEATURES
        return self.fitted_tiles("short differences" if short else "long differences")

    def launch_differences(
        self, rates: Rates | None, matrix: DirectMatrix | None, conditions: DirectMatrix | None
    ) -> None:
        of_conditions = self.builder.tiles["conditions"]
        if programs := (rates is not None) + sum(each.programs for each in (matrix, conditions) if each):
            self.launch(
                differences_kernel,
                self.difference_tiles(),
                programs,
                batch=rates and self.batch,  # What is not used must not make Triton compile anew.
                formula=rates and self.formula,
                rates=rates,
                matrix=matrix,
                conditions=conditions,
                CONDITION_ROWS=of_conditions.rows,
                CONDITION_STEP=of_conditions.features,
            )

    # Sweeps.

    def blocks_of(self, rows: range, height: int) -> range:
        """The numbers of the blocks of some rows, which start and stop with a block or a part."""

        def block_at(row: int) -> int:
            if row <= self.n:
                return ceil_div(row, height)
            draw, local = divmod(row - self.n, self.part_rows)
            return (
                ceil_div(self.n, height) + draw * ceil_div(self.part_rows, height) + ceil_div(local, height)
            )

        return range(block_at(rows.start), block_at(max(rows.start, rows.stop)))

    def sweep_of(self, weights: Weights, grid: Grid, stripe_width: int) -> Sweep:
        task, (aa, bb, ab) = self.task, self.task.scales(self.n, self.m)
        pairs = Pairs(
            scales=(Float64(aa), Float64(bb), Float64(ab / 2)),
            self_pairs=constant(task.self_pairs),
            self_pairs_in_a=constant(task.has_self_pairs(AA)),
            grad_a=int(task.grad_a),
            grad_b=int(task.grad_b),
            stripe_width=stripe_width,
        )
        return Sweep(self.batch, self.formula, self.params, pairs, weights, grid)

    def float64_tiles(self) -> Tiles:
        return self.fitted_tiles("float64 short" if self.features <= MOST_SHORT_FEATURES else "float64 long")

    def finish(
        self,
        weights: Weights,
        sums: Sums | None,
        total: Total,
        centring: Centring | None = None,
        side: int = 0,
    ) -> None:
        """The total from the float32 `sums`, and the float64 sweep wherever it may be needed."""
        builder, tiles = self.builder, self.float64_tiles()
        blocks = self.blocks_of(self.swept, tiles.rows)
        sweeps = sums is None or self.task.options.precision == "float32"
        if not (sweeps or total.pointer):
            return
        programs = min(len(blocks), ceil_div(2 * MULTIPROCESSORS, builder.batch)) if sweeps else 1
        if self.gradients:
            programs = min(
                programs, max(1, FLOAT64_BYTES // (builder.batch * tiles.rows * self.features * 8))
            )
        gradient_width = 4 if self.features <= MOST_SHORT_FEATURES else min(128, 512 // tiles.rows)
        with builder.temporary():
            self.launch(
                finish_kernel,
                tiles,
                programs,
                self.outputs,
                sweep=self.sweep_of(weights, Grid(programs, blocks.start, len(blocks)), STRIPE_WIDTH),
                sums=sums,
                total=total,
                redo=self._float64_sweep(programs, tiles) if sweeps else None,
                centring=centring,
                SIDE=side,
                GATED=centring is not None and self.in_float32,
                FEATURES=power_of_two(self.features) if INTERPRETED else gradient_width,
            )

    def _float64_sweep(self, programs: int, tiles: Tiles) -> Float64Sweep:
        def room(*shape: int) -> Any:
            return self.builder.allocate(programs, *shape, dtype=torch.float64)

        return Float64Sweep(
            rates=self.rates,
            bandwidth_weights_ptr=self.builder.buffer(self.operands.bandwidth_weights),
            gradients=self.gradients,
            totals=room(self.outputs),
            tiles=room(self.outputs, tiles.rows, tiles.columns),
            coefficients=self.gradients and room(STRIPE_WIDTH, tiles.rows),
            pulls=self.gradients and room(tiles.rows, self.features),
        )
