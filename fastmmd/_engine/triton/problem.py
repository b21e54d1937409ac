"""The host's side of prepare, sweep and finish. It allocates and launches, and does no arithmetic on the
data."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import tolerances
from ..task import Task, spans
from ..weights import Dense, Groups, PairWeights, RankOne
from . import launch as launcher
from .finish import finish_kernel, total_kernel
from .gram import matrix_kernel, multiply_kernel
from .launch import Tiles, ceil_div, encoded, formula_of, launch, tile_table
from .layout import ANCHORS, DIRECT, FLOAT64, GIVEN, HALVES, PRODUCTS, ROW_LINES, SUMS, TERMS, Buffers
from .prepare import anchors_kernel, pack_kernel
from .sweep import TURN, Results, Weights, sweep_kernel

TARGET_PROGRAMS = 512  # a few for each multiprocessor of a large GPU
MOST_PANEL_ROWS = 4096
PANEL_BYTES, FLOAT64_SCRATCH_BYTES = 64 << 20, 96 << 20


def multiply_into(out: Tensor, left: Tensor, right: Tensor, precision: str, add: bool = False) -> Tensor:
    """By cuBLAS if the global setting gives the precision that was asked for. The setting is never
    changed."""
    if (torch.backends.cuda.matmul.fp32_precision == "tf32") == (precision == "tf32"):
        return out.baddbmm_(left, right) if add else torch.bmm(left, right, out=out)
    tiles, (batch, rows, columns) = tile_table(out.device)["multiply"], out.shape
    grid = (batch * ceil_div(rows, tiles.rows) * ceil_div(columns, tiles.columns),)
    launch(
        *(multiply_kernel, grid, tiles.warps, left, right, out, left.stride(), right.stride(), out.stride()),
        *(rows, columns, left.shape[2]),
        ADD=add,
        PRECISION="tf32" if precision == "tf32" else "ieee",
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        FEATURES=tiles.features,
    )
    return out


class Span(NamedTuple):
    """Consecutive rows, by their numbers through all parts."""

    first: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.first


class Problem:
    """A batch of problems on the GPU, under one way of forming t."""

    def __init__(self, task: Task, a: Tensor, b: Tensor, mode: Any) -> None:
        launcher.check_device(a)
        self.task, self.a, self.b, self.mode = task, a, b, mode
        self.batch, self.n, self.features = a.shape
        self.draws = 0 if task.blocks == "own" else task.draws
        self.part_rows = b.shape[1] // task.draws
        self.rows = self.n + self.draws * self.part_rows
        self.sets = a, b, self.n, self.part_rows, self.draws, self.features
        self.table = tile_table(a.device)
        self.row_tiles = self.table["rows" if self.features <= 128 else "long rows"]
        # The next power of two, which tiles need.
        self.padded_features = 1 << (self.features - 1).bit_length()
        self.panels: dict[Span, Tensor] = {}

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.a.new_empty((self.batch, *shape), dtype=dtype)

    def prepare(
        self, task: Task, rates: Tensor | None, may_shift: bool = False, mix: Tensor | None = None
    ) -> None:
        """The anchors, and the facts about the task's kernel. Without `rates`, it writes the task's
        constants."""
        self.task, profile, tiles = task, task.profile, self.table["anchors"]
        bandwidths = len(task.constants) if rates is None else rates.shape[1]
        self.chunks = ceil_div(self.features, tiles.features)
        earlier = getattr(self, "buffers", None)
        self.buffers: Buffers = Buffers(
            self.empty(bandwidths, dtype=torch.float64) if rates is None else rates,
            self.empty(int(TERMS) + 2 * bandwidths),
            earlier.points if earlier else self.empty(int(ANCHORS), self.features),
            earlier.rows if earlier else self.empty(int(ROW_LINES), self.rows * (self.mode != FLOAT64) or 1),
        )
        self.gaps = self.empty(self.chunks, int(ANCHORS), int(ANCHORS))
        self.common = *self.sets, bandwidths, self.buffers, formula_of(profile)
        forgiving = profile.traits.bounded and profile.traits.smooth
        launch(
            *(anchors_kernel, (self.batch * self.chunks,), tiles.warps, *self.common),
            gaps_ptr=self.gaps,
            constants=encoded(*task.constants) if rates is None else (),
            mix_ptr=mix,
            chunks=self.chunks,
            may_shift=int(may_shift),
            flat_below=0.0 if task.per_bandwidth else profile.flat_below,
            harmless=forgiving
            * tolerances.HARMLESS
            / tolerances.NEAR_TENSOR_CORES
            / max(1.0, abs(profile.exponent)),
            CLUSTERS=profile.radial and self.mode in (HALVES, PRODUCTS),
            FEATURES=min(tiles.features, max(16, self.padded_features)),
        )

    def pack(self, span: Span) -> Tensor:
        """The residuals of some rows. The last two panels are kept, and a part of one is a view of it."""
        for kept, panel in self.panels.items():
            if kept.first <= span.first and span.stop <= kept.stop:
                return panel[:, span.first - kept.first : span.stop - kept.first]
        width = min(self.row_tiles.features, max(16, self.padded_features))
        if self.mode == HALVES:
            panel = self.empty(span.size, 2 * width, dtype=torch.float16)
        else:
            panel = self.empty(span.size, self.features if self.mode == PRODUCTS else 1)
        launch(
            pack_kernel,
            (self.batch * ceil_div(span.size, self.row_tiles.rows),),
            self.row_tiles.warps,
            *self.common,
            gaps_ptr=self.gaps,
            packed_ptr=panel,
            chunks=self.chunks,
            first=span.first,
            count=span.size,
            MODE=self.mode,
            ROWS=self.row_tiles.rows,
            FEATURES=width,
        )
        self.panels = {span: panel}
        return panel

    def block_of(self, row: int, height: int) -> int:
        """The number of the block that starts at a row, or at the end of a part."""
        if row <= self.n:
            return ceil_div(row, height)
        draw, local = divmod(row - self.n, self.part_rows)
        return ceil_div(self.n, height) + draw * ceil_div(self.part_rows, height) + ceil_div(local, height)

    def matrix(self, values: Tensor, pooled: bool, known: Tensor | None = None) -> Tensor:
        """Fills `values` with `a` against `b`, or if `pooled` with all rows against each other."""
        tiles, mode, source = self.table["matrix"], self.mode if known is None else GIVEN, known
        rows, columns = (Span(0, self.rows),) * 2 if pooled else (Span(0, self.n), Span(self.n, self.rows))
        if mode in (DIRECT, PRODUCTS):
            self.pack(Span(0, self.rows))
        if mode == PRODUCTS:
            source = multiply_into(values, self.pack(rows), self.pack(columns).mT, self.task.precision)
        first_block = self.block_of(columns.first, tiles.rows)
        row_blocks = self.block_of(rows.stop, tiles.rows)
        column_blocks = self.block_of(columns.stop, tiles.rows) - first_block
        launch(
            *(matrix_kernel, (self.batch * row_blocks * column_blocks,), tiles.warps, *self.common),
            source_ptr=source,
            values_ptr=values,
            first_block=first_block,
            row_blocks=row_blocks,
            column_blocks=column_blocks,
            first_column=columns.first,
            MODE=mode,
            ROWS=tiles.rows,
            FEATURES=self.padded_features if mode == DIRECT else tiles.features,
        )
        return values


class Sweep:
    """One pair sum over a prepared problem."""

    def __init__(self, problem: Problem, weights: PairWeights, mix: Tensor | None) -> None:
        self.problem, self.task, self.weights, self.mix = problem, problem.task, weights, mix
        task, a, b = self.task, problem.a, problem.b
        self.outputs = problem.buffers.rates.shape[1] if task.per_bandwidth else 1
        self.scales = task.scales(a.shape[1], b.shape[1])
        self.grad_a = torch.empty_like(a) if task.grad_a else None
        self.grad_b = torch.empty_like(b) if task.grad_b else None
        self.total = problem.empty(self.outputs, dtype=torch.float32 if task.float32_total else torch.float64)
        self.learning = Span(0 if task.grad_a else problem.n, problem.rows if task.grad_b else problem.n)
        self.swept = self.learning if task.gradient_only else Span(0, problem.rows)

    def in_float32(self, guarded: bool, known: Tensor | None = None) -> Tensor | None:
        """Returns the gate, which marks the problems that need float64. `known` holds t, and is
        overwritten."""
        problem, gradients = self.problem, _pair(self.grad_a, self.grad_b)
        if problem.mode == PRODUCTS:
            tiles, splits = problem.table["sweep products"], 1
            planned = list(self._tiles_for_products())
        else:
            tiles = problem.table[
                "sweep direct" if problem.mode == DIRECT else f"sweep {max(16, problem.padded_features)}"
            ]
            tiles = tiles._replace(features=problem.padded_features) if problem.mode == DIRECT else tiles
            turns = ceil_div(max(problem.n, problem.part_rows), int(TURN))
            splits = min(
                turns, ceil_div(TARGET_PROGRAMS, problem.batch * ceil_div(self.swept.size, tiles.rows))
            )
            planned = [(self.swept, Span(0, problem.rows))]
        counts = [
            problem.block_of(rows.stop, tiles.rows) - problem.block_of(rows.first, tiles.rows)
            for rows, _ in planned
        ]
        finishing = ceil_div(self.learning.size, problem.row_tiles.rows)
        results = Results(
            problem.empty(self.outputs, sum(counts) * splits + finishing, int(SUMS), dtype=torch.float64),
            gradients
            if splits == 1
            else _pair(
                *(g if g is None else problem.empty(splits, *g.shape[1:]) for g in (self.grad_a, self.grad_b))
            ),
            problem.empty(splits, 1 + int(ANCHORS), problem.rows, dtype=torch.float64) if gradients else None,
            gradients,
        )
        weights, slot, current = _pointers(self.weights, torch.float32), 0, None
        left: Any
        right: Any
        if problem.mode != PRODUCTS or problem.rows <= self.panel_rows():
            problem.pack(Span(0, problem.rows))
        for (rows, columns), programs in zip(planned, counts, strict=True):
            fresh, current = rows != current, rows
            if fresh:
                left = None  # Its memory is freed before the next panel is made.
                left = problem.pack(rows if problem.mode == PRODUCTS else columns)
            mode, packed = problem.mode, left
            if problem.mode == PRODUCTS:
                right = packed = None
                right = left if columns == rows else problem.pack(columns)
                mode, packed = GIVEN, known
                if known is None:
                    mode, packed = PRODUCTS, problem.empty(rows.size, columns.size)
                    multiply_into(packed, left, right.mT, self.task.precision)
            self._launch(
                mode, tiles, packed, weights, results, None, rows, columns, programs, splits, slot, fresh
            )
            slot += programs * splits
            if problem.mode == PRODUCTS and (target := self._gradient_of(rows)) is not None:
                multiply_into(target, packed, right, self.task.precision, add=True)
        if gradients:
            launch(
                finish_kernel,
                (problem.batch * finishing,),
                problem.row_tiles.warps,
                *problem.common,
                results,
                first=self.learning.first,
                count=self.learning.size,
                splits=splits,
                first_slot=slot,
                slots=results.sums.shape[2],
                ROWS=problem.row_tiles.rows,
                FEATURES=min(problem.row_tiles.features, max(16, problem.padded_features)),
            )
        problem.panels = {}
        gate = problem.empty(dtype=torch.int32) if guarded else None
        self._add_up(results.sums, gate, float64=False)
        return gate

    def in_float64(self, gate: Tensor | None = None) -> None:
        """With a `gate`, only for the problems that it marks. The host never learns which those are."""
        problem = self.problem
        gradients = _pair(self.grad_a, self.grad_b)
        tiles = self.problem.table["sweep float64"]
        blocks = problem.block_of(self.swept.stop, tiles.rows) - problem.block_of(
            self.swept.first, tiles.rows
        )
        fitting = FLOAT64_SCRATCH_BYTES // (problem.batch * tiles.rows * problem.features * 8)
        programs = max(1, min(blocks, fitting, TARGET_PROGRAMS))
        results = Results(
            problem.empty(self.outputs, programs, int(SUMS), dtype=torch.float64),
            (problem.empty(programs, tiles.rows, problem.features, dtype=torch.float64),)
            if gradients
            else None,
            None,
            gradients,
        )
        weights, columns = _pointers(self.weights, torch.float64), Span(0, problem.rows)
        self._launch(FLOAT64, tiles, None, weights, results, gate, self.swept, columns, programs, 1, 0, True)
        self._add_up(results.sums, gate, float64=True)

    def panel_rows(self) -> int:
        problem, turn = self.problem, int(TURN)
        entries = PANEL_BYTES // 4 // problem.batch
        return max(turn, min(MOST_PANEL_ROWS, entries // problem.features, int(entries**0.5)) // turn * turn)

    def _tiles_for_products(self) -> Any:
        """Few large tiles. Those that add nothing, by the rule of `scales_of`, are left out."""
        problem, task, side = self.problem, self.task, self.panel_rows()
        a, b = Span(0, problem.n), Span(problem.n, problem.rows)
        if problem.rows <= side:
            a_panels, b_panels = [a], [b] if b.size else []
        else:
            parts = [
                a,
                *(
                    Span(first, first + problem.part_rows)
                    for first in range(b.first, b.stop, problem.part_rows)
                ),
            ]
            panels = [
                Span(part.first + span.start, part.first + span.stop)
                for part in parts
                for span in spans(part.size, side, int(TURN))
            ]
            a_panels = [p for p in panels if p.first < problem.n]
            b_panels = [p for p in panels if p.first >= problem.n]
        for rows in a_panels + b_panels:
            in_a = rows.first < problem.n
            learns, other_learns = (task.grad_a, task.grad_b) if in_a else (task.grad_b, task.grad_a)
            if task.gradient_only and not learns:
                continue
            own = [
                p
                for p in (a_panels if in_a else b_panels)
                if self.scales[not in_a] and (learns or p.first >= rows.first)
            ]
            other = (b_panels if in_a else a_panels) if learns or (in_a and not other_learns) else []
            wanted = sorted(own + other)
            if problem.rows <= side and wanted:
                wanted = [Span(wanted[0].first, wanted[-1].stop)]
            yield from ((rows, columns) for columns in wanted)

    def _gradient_of(self, rows: Span) -> Tensor | None:
        gradient, first = (self.grad_a, 0) if rows.first < self.problem.n else (self.grad_b, self.problem.n)
        return None if gradient is None else gradient[:, rows.first - first : rows.stop - first]

    def _launch(
        self, mode: Any, tiles: Tiles, packed: Tensor | None, weights: Weights, results: Results,
        gate: Tensor | None, rows: Span, columns: Span, programs: int, splits: int, slot: int, fresh: bool,
    ) -> None:  # fmt: skip
        problem, task = self.problem, self.task
        launch(
            *(sweep_kernel, (problem.batch * programs, self.outputs * splits), tiles.warps, *problem.common),
            packed_ptr=packed,
            packed_stride=0 if packed is None or problem.batch == 1 else packed.stride(0),
            weights=weights,
            scales=encoded(*self.scales),
            mix_ptr=self.mix,
            results=results,
            gate_ptr=gate,
            first_block=problem.block_of(rows.first, tiles.rows),
            stop_block=problem.block_of(rows.stop, tiles.rows),
            programs=programs,
            splits=splits,
            first_row=rows.first,
            first_column=columns.first,
            stop_column=columns.stop,
            first_slot=slot,
            slots=results.sums.shape[2],
            self_pairs=int(task.self_pairs),
            grad_a=int(task.grad_a),
            grad_b=int(task.grad_b),
            fresh=int(fresh),
            GRADIENT=results.gradients is not None,
            MODE=mode,
            ROWS=tiles.rows,
            COLUMNS=tiles.columns,
            FEATURES=tiles.features,
        )

    def _add_up(self, sums: Tensor, gate: Tensor | None, float64: bool) -> None:
        problem, task, tiles = self.problem, self.task, self.problem.table["total"]
        if task.gradient_only and (float64 or gate is None):
            return
        launch(
            *(total_kernel, (problem.batch,), tiles.warps, sums, problem.buffers.facts, self.total, gate),
            weight_sum=encoded(task.weight_sum(problem.n, problem.b.shape[1]) or 0.0),
            bandwidths=problem.buffers.rates.shape[1],
            outputs=self.outputs,
            slots=sums.shape[2],
            whole=int(task.blocks == "all"),
            nonnegative=int(task.nonnegative),
            gradient_only=int(task.gradient_only),
            BOUNDED=task.profile.traits.bounded,
            FLOAT64=float64,
            ROWS=tiles.rows,
        )


def _pair(first: Tensor | None, second: Tensor | None) -> tuple[Any, Any] | None:
    """One tensor stands in for a missing one, which no program touches."""
    if first is None and second is None:
        return None
    return second if first is None else first, first if second is None else second


def _pointers(weights: PairWeights, dtype: torch.dtype) -> Weights:
    if isinstance(weights, RankOne):
        return Weights((weights.a, weights.b), (weights.a_own, weights.b_own), None, None)
    if isinstance(weights, Groups):
        return Weights(
            (weights.a, weights.b), (weights.a, weights.b), (weights.a_groups, weights.b_groups), None
        )
    if not isinstance(weights, Dense):
        return Weights(None, None, None, None)
    # A GeForce GPU converts float64 slowly, so that is done once and not for each use.
    narrowed = {id(matrix): matrix for matrix in weights}
    if dtype == torch.float32:
        narrowed = {key: matrix.float() for key, matrix in narrowed.items()}
    return Weights(None, None, None, tuple(narrowed[id(matrix)] for matrix in weights))
