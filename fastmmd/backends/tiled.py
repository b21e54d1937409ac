"""The one algorithm for large problems, on every device: vendor product, fused step, vendor product."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._progress import tracked
from . import tolerances
from .anchors import Anchors, Panel
from .repeats import rounds_alike
from .steps import Steps, Tile, TileSums
from .tasks import AB, BLOCK_SIDES, BlockWeights, PairWeights, Sums, Task, spans, tile_pairs

KEPT_ELEMENTS = (
    1 << 22
)  # On a card, larger sets' residuals are made anew for each tile, to bound the workspace.
LONG_FEATURES = 512  # Up to here, one product for residuals and anchors beats a second pass over the tile.


class OutOfRange(ArithmeticError):
    """The data or the rates do not fit float32."""


class Tiled:
    def __init__(self, steps: Steps, float32: bool = True) -> None:
        self.steps, self.float32 = steps, float32

    def pair_sum(self, task: Task, a: Tensor, b: Tensor, rates: Tensor, weights: PairWeights) -> Sums:
        if len(runs := self._problems(a, b)) == 1:
            return self._pair_sum(task, a, b, rates, weights)
        parts = [
            self._pair_sum(task, a[span], b[span], rates[span], type(weights)(*(w[span] for w in weights)))
            for span in runs
        ]
        return tuple(None if same[0] is None else torch.cat(same) for same in zip(*parts, strict=True))  # type: ignore[return-value]

    def matrix(self, task: Task, a: Tensor, b: Tensor, rates: Tensor) -> Tensor:
        result, same = a.new_empty(*a.shape[:2], b.shape[1]), task.blocks == "own"
        for span, sweep in self._sweeps(task, a, b, rates):
            for rows, columns, tile in sweep.tiles(0, 0 if same else 1, half=same):
                target = result[span, rows, columns]
                if tile.left.rows.dtype == a.dtype:
                    self.steps.values(tile, target)
                else:
                    self.steps.values(tile, wide := torch.empty_like(target, dtype=torch.float64))
                    target.copy_(wide)
                if tile.diagonal:
                    upper = target.new_ones(target.shape[1:], dtype=torch.bool).triu_()
                    target.copy_(torch.where(upper, target, target.mT))
                elif same:
                    result[span, columns, rows] = target.mT
        return result

    def product(
        self,
        task: Task,
        a: Tensor,
        b: Tensor,
        rates: Tensor,
        vectors: Tensor,
        factors: tuple[Tensor, Tensor] | None,
        mask: BlockWeights,
    ) -> Tensor:
        result = a.new_zeros(len(a), rates.shape[1] if task.per_width else 1, a.shape[1], vectors.shape[2])
        for span, sweep in self._sweeps(task, a, b, rates):
            dtype, own_mask = sweep.sets[0].dtype, BlockWeights(*(w if w is None else w[span] for w in mask))
            totals = result[span].to(dtype)
            for rows, columns, tile in sweep.tiles(0, 0 if task.blocks == "own" else 1, half=False):
                values = tile.room(reuse=not task.per_width)
                for index, one in enumerate(_each_output(task, tile)):
                    self.steps.values(one, values)
                    if tile.diagonal and not task.self_pairs:
                        values.diagonal(dim1=1, dim2=2).mul_(0)
                    if (kept := own_mask.tile(rows, columns).dense()) is not None:
                        values *= kept
                    if factors is not None:
                        values *= factors[0][span, rows].to(dtype) @ factors[1][span, columns].to(dtype).mT
                    self.steps.add_product(
                        totals[:, index, rows], values, vectors[span, columns].to(dtype), 1.0
                    )
            if dtype != a.dtype:
                result[span] = totals
        return result

    def margins(self, task: Task, a: Tensor, b: Tensor, rates: Tensor) -> tuple[Tensor, Tensor]:
        same, rows = task.blocks == "own", rates.new_zeros(a.shape[:2])
        columns = rows if same else rates.new_zeros(b.shape[:2])
        for span, sweep in self._sweeps(task, a, b, rates):
            for down, across, tile in sweep.tiles(0, 0 if same else 1, half=same):
                row_sums, column_sums = self.steps.margins(tile, not tile.diagonal)
                rows[span, down] += row_sums
                if column_sums is not None:
                    columns[span, across] += column_sums
        return rows, columns

    def _problems(self, a: Tensor, b: Tensor) -> list[slice]:
        """Runs of problems whose tiles and panels together are about the size of one problem's."""
        side, features = self.steps.panel_rows(a.shape[2], a.dtype), a.shape[2]
        rows = min(side, max(a.shape[1], b.shape[1]))
        return spans(len(a), max(1, side * (side + features) // (rows * (rows + features))))

    def _sweep(self, task: Task, a: Tensor, b: Tensor, rates: Tensor) -> "_Sweep":
        if a.dtype == torch.float32 and self.float32 and _suits_float32(self.steps, task, a, b):
            with contextlib.suppress(OutOfRange):
                return _Sweep(self.steps, task, a, b, rates)
        return _Sweep(self.steps, task, a.double(), b.double(), rates)

    def _sweeps(self, task: Task, a: Tensor, b: Tensor, rates: Tensor) -> Iterator[tuple[slice, "_Sweep"]]:
        for span in tracked(self._problems(a, b)):
            yield span, self._sweep(task, a[span], b[span], rates[span])

    def _pair_sum(self, task: Task, a: Tensor, b: Tensor, rates: Tensor, weights: PairWeights) -> Sums:
        sums, unsound = _PairSum(self._sweep(task, a, b, rates), weights).run()
        if unsound is not None and not self.steps.may_read:
            return self.steps.redo(task, (a, b), rates, weights, sums, unsound)
        if unsound is not None and unsound.any():
            sums = self._redo(task, a, b, rates, weights)
        total, *gradients = sums
        return total, *(g if g is None else g.to(a.dtype) for g in gradients)  # type: ignore[return-value]

    def _redo(self, task: Task, a: Tensor, b: Tensor, rates: Tensor, weights: PairWeights) -> Sums:
        return _PairSum(_Sweep(self.steps, task, a.double(), b.double(), rates), weights).run()[0]


def _suits_float32(steps: Steps, task: Task, a: Tensor, b: Tensor) -> bool:
    if not task.profile.radial and a.shape[2] < tolerances.LEAST_DOT_FEATURES:
        return False
    if not steps.may_read:
        return True
    unrounded = torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    return unrounded and tolerances.averages_out(a.shape[1], b.shape[1], a.shape[2])


def _each_output(task: Task, tile: Tile) -> list[Tile]:
    if not task.per_width:
        return [tile]
    return [tile._replace(rates=rate.contiguous()) for rate in tile.rates.split(1, 1)]


class _Sweep:
    """The tiles of some problems."""

    def __init__(self, steps: Steps, task: Task, a: Tensor, b: Tensor, rates: Tensor) -> None:
        self.steps, self.task, self.rates = steps, task, rates
        self.sets = (a,) if task.blocks == "own" else (a, b)
        self.spans = [spans(rows.shape[1], steps.panel_rows(a.shape[2], a.dtype), 16) for rows in self.sets]
        self.anchors = None if steps.direct else Anchors(self.sets, task.profile.radial, steps.may_read)
        self.keeps = steps.may_read or sum(rows.numel() for rows in self.sets) <= KEPT_ELEMENTS
        self.room = a.new_empty(len(a) * max(each[0].stop for each in self.spans) ** 2 * steps.uses_room)
        self.kept: dict[tuple[int, int], Panel] = {}
        if steps.may_read and a.dtype == torch.float32 and not self.in_range().all():
            raise OutOfRange

    def in_range(self) -> Tensor:
        """For each problem, whether float32 can hold its squared lengths and its rates."""
        (low, high), profile = tolerances.FLOAT32_RANGE, self.task.profile
        if self.anchors is None or not self.keeps:
            norms = [torch.linalg.vector_norm(rows, dim=2).square_() for rows in self.sets]
        else:
            norms = [self.panel(side, span).norms for side, each in enumerate(self.spans) for span in each]  # type: ignore[misc]
        if self.anchors is not None and self.anchors.count > 1:
            norms.append(self.anchors.gaps[:, 0])
        sizes = torch.cat([torch.cat(norms, 1).amax(1, keepdim=True), self.rates], 1)
        if not profile.radial:
            sizes = (8 * sizes[:, :1] * sizes[:, 1:] + profile.offset) ** (
                profile.exponent * (1 + profile.squared)
            )
        return ((low < sizes) & (sizes < high)).all(1)

    def panel(self, side: int, span: slice) -> Panel:
        known = self.kept.get((side, span.start))
        if known is not None and self.keeps:
            return known
        rows = self.sets[side][:, span].contiguous()
        if self.anchors is None:
            return Panel(rows)
        panel = self.steps.prepare(
            self.anchors.panel(rows) if known is None else self.anchors.refill(known, rows)
        )
        small = panel._replace(rows=self.room, residuals=None, operand=None, halves=None)
        self.kept[side, span.start] = panel if self.keeps else small
        return panel

    def _room(self, shape: tuple[int, ...]) -> Tensor:
        return self.room[: math.prod(shape)].view(shape) if self.steps.uses_room else self.room

    def tiles(self, left: int, right: int, half: bool) -> Iterator[tuple[slice, slice, Tile]]:
        """With `half`, only those on and above the diagonal."""
        task, current = self.task, None
        for rows, columns in tracked(list(tile_pairs(self.spans[left], self.spans[right], half))):
            if rows != current:
                current, first = rows, self.panel(left, rows)
            diagonal = left == right and rows == columns
            second = first if diagonal else self.panel(right, columns)
            products, shape = None, (*first.rows.shape[:2], second.rows.shape[1])
            if self.anchors is not None:
                products = self.steps.products(first, second, self._room(shape))
            yield (
                rows,
                columns,
                Tile(task.profile, self.rates, first, second, products, diagonal, task.self_pairs),
            )


class _Gradient:
    """One set's gradient, and the size of its rounding errors.

    With C = w · F′ it is Σ_j C_ij (z_i − z_j), or Σ_j C_ij z_j for a kernel of the dot product. The
    residuals' part is a matrix product. The rest needs only sums of C, which cancel in float64 before they
    meet a row.
    """

    def __init__(self, sweep: _Sweep, side: int) -> None:
        self.sweep, self.side, rows = sweep, side, sweep.sets[side]
        self.total = torch.zeros_like(rows, dtype=torch.float64 if sweep.anchors is None else rows.dtype)
        count = 0 if sweep.anchors is None else sweep.anchors.count
        self.mass, self.anchor_mass = (
            rows.new_zeros(*rows.shape[:2], k, dtype=torch.float64) for k in (1, count)
        )
        self.squares, self.running = rows.new_zeros(2, len(rows), dtype=torch.float64)
        self.sign = -1.0 if sweep.task.profile.radial else 1.0

    def add(
        self, span: slice, coefficients: Any, other: Panel, sums: Any, squares: Any, factor: float
    ) -> None:
        steps, total = self.sweep.steps, self.total[:, span]
        self.squares.add_(squares, alpha=factor * factor)
        if other.operand is None:
            total.add_(sums, alpha=factor)
            return
        self.mass[:, span].add_(sums, alpha=factor)
        features = total.shape[2]
        if other.anchors is None or features > LONG_FEATURES:
            steps.add_product(total, coefficients, other.operand[:, :, :features], self.sign * factor)
            if other.anchors is not None:
                self.anchor_mass[:, span].add_(coefficients @ other.operand[:, :, features:], alpha=factor)
        else:
            both = steps.multiply(coefficients, other.operand)
            total.add_(both[:, :, :features], alpha=-factor)
            self.anchor_mass[:, span].add_(both[:, :, features:], alpha=factor)

    def end_block(self) -> None:
        """Note how large the float32 running totals have grown, before the next block cancels them."""
        if (anchors := self.sweep.anchors) is not None:
            step = 1 + self.total.shape[1] // 128
            size = step * torch.linalg.vector_norm(self.total[:, ::step], dim=(1, 2)).double() ** 2
            if anchors.count > 1:  # A row's own anchor does not count, but is not known here: take the least.
                masses = self.anchor_mass.square()
                size += (masses @ anchors.gaps.double()).amin(2).sum(1)
            self.running = torch.maximum(self.running, size)

    def finish(self) -> Tensor:
        sweep, dtype = self.sweep, self.sweep.sets[0].dtype
        if (anchors := sweep.anchors) is None:
            return self.total.to(dtype)
        if not anchors.radial:
            return self.total.addcmul_(self.mass.to(dtype), anchors.points)
        for span in sweep.spans[self.side]:
            panel, total = sweep.panel(self.side, span), self.total[:, span]
            assert panel.residuals is not None
            total.addcmul_(self.mass[:, span].to(dtype), panel.residuals)
            if panel.anchors is not None:
                own = panel.anchors.unsqueeze(2)
                masses = self.anchor_mass[:, span].scatter(2, own, 0.0)
                masses.scatter_(2, own, -masses.sum(2, keepdim=True))
                total.baddbmm_(masses.to(dtype), anchors.moved, alpha=-1)
        return self.total

    def room_for_repeats(self, gradient: Tensor) -> Tensor:
        """Negative if the gradient is unsound. From 1 on, it is sound even if its rounding errors add up."""
        rows, tiles = sum(rows.shape[1] for rows in self.sweep.sets), sum(map(len, self.sweep.spans))
        allowed = (tolerances.GRADIENT_BOUND * torch.linalg.vector_norm(gradient, dim=(1, 2)).double()) ** 2
        allowed = allowed.sub_(self.running, alpha=tolerances.RUNNING_ERROR**2 * (1 + tiles / 16))
        errors = tolerances.TERM_ERROR**2 * self.squares
        return ((allowed - errors) / (errors * (rows / 16) + 1e-300)).nan_to_num_(-1).add_(errors == 0)


class _PairSum:
    def __init__(self, sweep: _Sweep, weights: PairWeights) -> None:
        self.sweep, self.task, self.weights = sweep, sweep.task, weights
        wanted = (self.task.want_a, self.task.want_b)
        self.gradients = {side: _Gradient(sweep, side) for side in (0, 1) if wanted[side]}
        self.terms = sweep.rates.new_zeros(
            3, sweep.rates.shape[1] if self.task.per_width else 1, len(sweep.rates)
        )

    def run(self) -> tuple[Sums, Tensor | None]:
        """The result and, unless it needs no guard, the problems for which float32 was not enough."""
        sweep = self.sweep
        for block, scale in enumerate(self.task.scales(sweep.sets[0].shape[1], sweep.sets[-1].shape[1])):
            if scale:
                self._block(block, scale)
        total = self.terms.sum(0).T.contiguous()
        gradients = {side: gradient.finish() for side, gradient in self.gradients.items()}
        sums = total, gradients.get(0), gradients.get(1)
        if sweep.sets[0].dtype == torch.float64 or self.task.precision == "tf32":
            return sums, None
        # The caller of a lone block may yet subtract another from it.
        share = tolerances.CANCELLED if self.task.blocks == "all" else 2
        fragile = (total.abs() < share * self.terms.abs().sum(0).T).any(1)
        unsound = torch.zeros_like(fragile) if sweep.steps.may_read else ~sweep.in_range()
        for side, gradient in gradients.items():
            room = self.gradients[side].room_for_repeats(gradient)
            fragile, unsound = fragile | (room < 1), unsound | (room < 0)
        if sweep.steps.may_read and not fragile.any():
            return sums, None
        for side, rows in enumerate(sweep.sets):
            weights = self.weights.block(AB if self.task.blocks == "cross" else side)
            weights = weights.transposed() if side else weights
            unsound |= fragile & rounds_alike(self.task.profile, rows, sweep.rates, weights)
        return sums, unsound

    def _block(self, block: int, scale: float) -> None:
        (left, right), symmetric = BLOCK_SIDES[block], block != AB
        first, second = self.gradients.get(left), self.gradients.get(right)
        factor = scale * (2 if self.task.profile.radial else 1) * (2 if symmetric else 1)
        for rows, columns, tile in self.sweep.tiles(left, right, half=symmetric):
            # The value of a diagonal tile meets both orders of each pair anyway.
            averaged = symmetric and (first is not None or not tile.diagonal)
            weights = self.weights.block(block).tile(rows, columns, averaged)
            other = None if tile.diagonal else second
            for index, one in enumerate(_each_output(self.task, tile)):
                sums: TileSums = self.sweep.steps.sums(one, weights, first is not None, other is not None)
                self.terms[block, index].add_(
                    sums.total, alpha=scale * (2 if symmetric and not tile.diagonal else 1)
                )
            if first is not None:
                first.add(rows, tile.products, tile.right, sums.rows, sums.squares, factor)
            if other is not None:
                flipped = None if tile.products is None else tile.products.mT
                other.add(columns, flipped, tile.left, sums.columns, sums.squares, factor)
        if symmetric and first is not None:
            first.end_block()
