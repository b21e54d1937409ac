"""The four float32 sweeps of the pairs: by differences or by products, with t in registers or stored."""

from typing import Any

import torch

from ..task import Task, spans
from .kernels.anchors import ANCHORS, CHUNK, LINES, Anchored, anchors_kernel, pack_kernel
from .kernels.direct_sweeps import few_rows_sweep_kernel, short_rows_sweep_kernel
from .kernels.formulas import Rates
from .kernels.layout import Window, constant
from .kernels.matrices import DirectMatrix, gram_product_kernel, products_kernel
from .kernels.pairs import CHECKS, Grid, Sums, Sweep, Weights
from .kernels.product_sweep import gather_kernel, product_sweep_kernel
from .kernels.products import Partials
from .problem import (
    MOST_TINY_ROWS,
    MULTIPROCESSORS,
    STRIPE_WIDTH,
    Operands,
    Panel,
    Problem,
    formula_of,
    tiles_in,
    window_of,
)
from .program import Buffer, Builder, ceil_div
from .tile_shapes import Tiles, power_of_two

MOST_FUSED_FEATURES, MOST_FEATURE_SPLITS = 128, 8
# Their sum leaves room in the workspace for what each row needs. HSIC keeps two whole matrices beside them.
PANEL_BYTES, HALVES_BYTES, PARTIAL_BYTES = 100 << 20, 96 << 20, 32 << 20
HSIC_SHARE = 1 / 6


def products_for(builder: Builder, task: Task) -> str:
    if not builder.request.hardware.has_tensor_cores:
        return "float32"
    return "halves" if task.options.precision == "float32" else "high"


class Float32Problem(Problem):
    """`begin_sweep` lays a sweep out over its panels, and `sweep` then launches each panel."""

    in_float32 = True
    stripe_width = STRIPE_WIDTH
    gathers = True  # The gradient goes through `Partials`.

    def __init__(self, builder: Builder, task: Task, operands: Operands, centred: bool = False) -> None:
        super().__init__(builder, task, operands, centred)
        self.tiles = self.sweep_tiles()
        self.anchored: Any = None

    def sweep_tiles(self) -> Tiles:
        raise NotImplementedError

    def launch_sweep(self, panel: Panel, stored: Window | None, sweep: Sweep, **shared: Any) -> None:
        """`shared` has the other arguments that every sweep takes."""
        raise NotImplementedError

    def chunks(self) -> int:
        """Of the features, each with a program of its own for a block's gradient."""
        return 1

    def row_tiles(self) -> Tiles:
        tiles = self.builder.tiles["rows" if self.features <= MOST_FUSED_FEATURES else "long rows"]
        return tiles._replace(features=min(tiles.features, max(16, power_of_two(self.features))))

    def most_panel_rows(self) -> int:
        return max(1, PARTIAL_BYTES // (4 * (self.features + 1 + int(ANCHORS))) // 256) * 256

    def panels(self) -> list[Panel]:
        return [Panel(rows, self.all_rows) for rows in self.cut(self.swept, self.most_panel_rows())]

    def cut(self, rows: range, most: int) -> list[range]:
        """Into near-equal stretches of whole blocks."""
        height, blocks = self.tiles.rows, self.blocks_of(rows, self.tiles.rows)

        def row_at(block: int) -> int:
            draw, local = divmod(block - ceil_div(self.n, height), ceil_div(self.part_rows, height))
            return block * height if draw < 0 else self.n + draw * self.part_rows + local * height

        pieces = [blocks[span] for span in spans(len(blocks), max(1, most // height))]
        return [range(row_at(piece.start), row_at(piece.stop)) for piece in pieces]

    def _grad_rows_in(self, rows: range) -> range:
        start = max(rows.start, self.grad_rows.start)
        return range(start, max(start, min(rows.stop, self.grad_rows.stop)))

    def begin_sweep(self, panels: list[Panel]) -> Sums:
        """Gives each panel its programs, and each program its slots."""
        self.grids: dict[Panel, tuple[Grid, int]] = {}
        slots = gradient_slots = 0
        for panel in panels:
            rows = self._grad_rows_in(panel.rows)
            blocks, grad_blocks = (self.blocks_of(each, self.tiles.rows) for each in (panel.rows, rows))
            unsplit = len(blocks) + len(grad_blocks) * (self.chunks() - 1)
            splits = min(
                self.splits_to_fill(unsplit, self.tiles),
                ceil_div(self.longest_part, self.stripe_width),
                max(1, self.most_panel_rows() // max(1, len(rows))),
            )
            grid = Grid(
                programs=unsplit * splits,
                first_block=blocks.start,
                blocks=len(blocks),
                first_grad_block=grad_blocks.start,
                grad_blocks=len(grad_blocks),
                splits=splits,
                first_slot=slots,
            )
            self.grids[panel] = grid, gradient_slots
            slots += len(blocks) * splits
            gradient_slots += ceil_div(len(rows), self.row_tiles().rows) if self.gathers else grid.programs
        self.sums = Sums(
            totals=self.builder.allocate(self.outputs, slots, dtype=torch.float64),
            checks=self.builder.allocate(self.outputs, slots, int(CHECKS)),
            slots=slots,
            gradient_squares=self.gradients and self.builder.allocate(gradient_slots, 2),
            gradient_slots=gradient_slots,
        )
        return self.sums

    def sweep(self, panel: Panel, weights: Weights, stored: Window | None = None) -> None:
        """`stored` is the panel's t, if the caller has it."""
        (grid, first_slot), rows, partials = self.grids[panel], self._grad_rows_in(panel.rows), None
        with self.builder.temporary():
            if rows and self.gathers:
                products = self.builder.allocate(grid.splits, len(rows), self.features)
                row_sums = self.builder.allocate(grid.splits, 1 + int(ANCHORS), len(rows))
                partials = Partials(products, row_sums, rows.start, len(rows), grid.splits)
            shared = {"sums": self.sums, "gradients": self.gradients, "partials": partials}
            self.launch_sweep(panel, stored, self.sweep_of(weights, grid, self.stripe_width), **shared)
            if partials:
                self.launch(
                    gather_kernel,
                    self.row_tiles(),
                    ceil_div(len(rows), self.row_tiles().rows),
                    formula=formula_of(self.task.profile.identity()),
                    anchored=self.anchored,
                    first_slot=first_slot,
                    **shared,
                )


class ShortRows(Float32Problem):
    """Direct differences, with each row's few features in registers."""

    def __init__(self, builder: Builder, task: Task, operands: Operands, centred: bool = False) -> None:
        super().__init__(builder, task, operands, centred)
        self.gathers = self.longest_part > self.stripe_width

    def sweep_tiles(self) -> Tiles:
        return self.fitted_tiles("sweep short")._replace(features=self.features)

    def launch_sweep(self, panel: Panel, stored: Window | None, sweep: Sweep, **shared: Any) -> None:
        sweep = sweep._replace(
            batch=self.batch._replace(vectors=constant(self.features), vector_width=constant(1))
        )
        if self.gathers:
            shared["gradients"] = None
        self.launch(
            short_rows_sweep_kernel, self.tiles, sweep.grid.programs, self.outputs, sweep=sweep, **shared
        )


class FewRows(Float32Problem):
    """Direct differences, with all of t stored. It fills the device by splitting the features: in the
    distances, and again in the gradient."""

    gathers = False

    def sweep_tiles(self) -> Tiles:
        tiles = self.fitted_tiles("sweep tiny" if self.longest_part <= MOST_TINY_ROWS else "sweep few rows")
        return tiles._replace(features=min(tiles.features, max(32, power_of_two(self.features))))

    def float64_tiles(self) -> Tiles:
        return self.fitted_tiles("float64 few rows")

    def panels(self) -> list[Panel]:
        return [Panel(self.swept, self.all_rows)]

    def room_for_whole(self) -> Window:
        rows, tiles = self.all_rows, self.difference_tiles()
        splits = self.splits_to_fill(tiles_in(window_of(None, rows, rows), tiles.rows), tiles)
        splits = min(splits, MOST_FEATURE_SPLITS, ceil_div(self.features, 8 * tiles.features))
        pointer = self.builder.allocate(splits, len(rows), len(rows))
        return window_of(pointer, rows, rows, splits, MOST_FEATURE_SPLITS)

    def _span(self) -> int:
        """How many tiles of features a program takes."""
        grad_blocks = max(1, len(self.blocks_of(self.grad_rows, self.tiles.rows)))
        return ceil_div(self.features, self.tiles.features * self.splits_to_fill(grad_blocks, self.tiles))

    def chunks(self) -> int:
        return ceil_div(self.features, self.tiles.features * self._span())

    def launch_sweep(self, panel: Panel, stored: Window | None, sweep: Sweep, **shared: Any) -> None:
        part_room = ceil_div(self.longest_part, self.tiles.columns) * self.tiles.columns
        shape = sweep.grid.programs, 1 + self.draws, part_room, self.tiles.rows
        self.launch(
            few_rows_sweep_kernel,
            self.tiles,
            sweep.grid.programs,
            self.outputs,
            sweep=sweep,
            stored=self.whole,
            coefficients_ptr=self.gradients and self.builder.allocate(*shape),
            part_room=part_room,
            span=self._span(),
            **shared,
        )


class Fused(Float32Problem):
    """Products of residuals, with each row's halves in registers."""

    def __init__(self, builder: Builder, task: Task, operands: Operands, centred: bool = False) -> None:
        self.products = products_for(builder, task)
        super().__init__(builder, task, operands, centred)
        # The halves are packed a slab of features at a time, in whole tiles.
        self.half = torch.float32 if self.products == "float32" else torch.float16
        room = HALVES_BYTES * (HSIC_SHARE if builder.request.operation == "dependence" else 1)
        fitting = int(room / (2 * self.half.itemsize * len(self.all_rows) * self.tiles.features))
        self.slabs = spans(ceil_div(self.features, self.tiles.features), max(1, fitting))
        self.packed: slice | None = None
        # The longest stripe that still fills the device.
        programs = builder.batch * len(self.blocks_of(self.swept, self.tiles.rows)) * self.chunks()
        longest = power_of_two(self.longest_part * programs // (2 * MULTIPROCESSORS) + 1) // 2
        self.stripe_width = max(self.tiles.columns, 64, min(256, longest))

    def sweep_tiles(self) -> Tiles:
        return self.builder.tiles[f"sweep {max(32, power_of_two(self.features))}"]

    def chunks(self) -> int:
        return self.slabs[0].stop

    def start(self, rates: Rates | None, conditions: DirectMatrix | None) -> None:
        builder, tiles, count = self.builder, self.builder.tiles["anchors"], len(self.all_rows)
        self.launch_differences(None, None, conditions)
        self.anchored = Anchored(
            count=builder.allocate(dtype=torch.int32),
            points=builder.allocate(int(ANCHORS), self.features),
            lines=builder.allocate(int(LINES), count),
            halves=builder.allocate(count, 2, self.chunks() * self.tiles.features, dtype=self.half),
            first_chunk=0,
            chunks=0,
        )
        chunks = ceil_div(self.features, tiles.features)
        self.gaps = {"gaps_ptr": builder.allocate(chunks, int(ANCHORS), int(ANCHORS)), "chunks": chunks}
        self.launch(anchors_kernel, tiles, chunks, rates=rates, anchored=self.anchored, **self.gaps)
        if self.whole:
            self.fill(self.whole)

    def _pack(self, slab: slice) -> None:
        if slab == self.packed:
            return
        tiles, each = self.row_tiles(), self.tiles.features // int(CHUNK)
        first, stop = slab.start * each, slab.stop * each
        self.anchored = self.anchored._replace(first_chunk=first, chunks=stop - first)
        programs, assigned = ceil_div(len(self.all_rows), tiles.rows), int(self.packed is not None)
        self.launch(pack_kernel, tiles, programs, anchored=self.anchored, assigned=assigned, **self.gaps)
        self.packed = slab

    def fill(self, window: Window, kernel: bool = False, distances: Window | None = None) -> None:
        if distances or (kernel and self.gram_needs_float64()):
            super().fill(window, kernel, distances)
            return
        tiles = self.builder.tiles["products"]
        if self.builder.batch * tiles_in(window, tiles.rows) < MULTIPROCESSORS:
            tiles = self.builder.tiles["small products"]
        for slab in self.slabs:
            self._pack(slab)
            self.launch(
                products_kernel,
                tiles._replace(features=min(tiles.features, self.tiles.features)),
                tiles_in(window, tiles.rows),
                formula=self.formula if kernel else formula_of(self.task.profile.identity()),
                params_ptr=self.params if kernel else None,
                anchored=self.anchored,
                window=window,
                PRODUCTS=self.products,
            )

    def multiply_gram(self, vectors: Buffer, result: Buffer, width: int) -> None:
        (slab,), tiles = self.slabs, self.builder.tiles["gram product"]
        self._pack(slab)
        self.launch(
            gram_product_kernel,
            tiles._replace(features=min(tiles.features, self.tiles.features)),
            ceil_div(self.n, tiles.rows),
            anchored=self.anchored,
            vectors_ptr=vectors,
            result_ptr=result,
            columns=self.m,
            width=width,
            PRODUCTS=self.products,
        )

    def launch_sweep(self, panel: Panel, stored: Window | None, sweep: Sweep, **shared: Any) -> None:
        grid = sweep.grid
        # Backwards, as the last slab is still packed.
        for slab in reversed(self.slabs if shared["partials"] else self.slabs[:1]):
            self._pack(slab)
            programs = grid.splits * (grid.blocks + grid.grad_blocks * (slab.stop - slab.start - 1))
            self.launch(
                product_sweep_kernel,
                self.tiles,
                programs,
                self.outputs,
                sweep=sweep._replace(grid=grid._replace(programs=programs)),
                anchored=self.anchored,
                stored=stored or self.whole,
                PRODUCTS=self.products,
                **shared,
            )


class Tiled(Fused):
    """Products of residuals, with t stored a panel at a time, for rows too long to hold in registers."""

    def sweep_tiles(self) -> Tiles:
        return self.builder.tiles[
            "sweep without tensor cores" if self.products == "float32" else "sweep stored"
        ]

    def panels(self) -> list[Panel]:
        """Where they do not all fit in one, each set's rows meet the columns that `stripe_of` gives them."""
        task, count, scales = self.task, len(self.all_rows), self.task.scales(self.n, self.m)
        fits = 4 * count * count <= PANEL_BYTES and len(self.grad_rows) <= self.most_panel_rows()
        if fits and task.blocks != "cross":
            return [Panel(self.swept, self.all_rows)]
        panels, sets, needs_grad = [], (range(self.n), range(self.n, count)), (task.grad_a, task.grad_b)
        for side, own in enumerate(sets):
            meets_other = sets[1] and (needs_grad[side] or (side == 0 and not needs_grad[1]))
            met = [each for each, meets in ((own, scales[side]), (sets[1 - side], meets_other)) if meets]
            if not (own and met) or (task.gradient_only and not needs_grad[side]):
                continue
            first, stop = min(each.start for each in met), max(each.stop for each in met)
            for rows in self.cut(own, min(self.most_panel_rows(), PANEL_BYTES // (4 * (stop - first)))):
                start = (
                    max(first, rows.start - self.stripe_width)
                    if scales[side] and not needs_grad[side]
                    else first
                )
                panels.append(Panel(rows, range(start, stop)))
        return panels

    def launch_sweep(self, panel: Panel, stored: Window | None, sweep: Sweep, **shared: Any) -> None:
        super().launch_sweep(panel, stored or self.arguments(panel), sweep, **shared)
