"""The pair sum again in float64, for the rare problem that needs it. The others' programs return at once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..tasks import AB, PairWeights, Sums, Task
from .formulas import constants, mixture
from .launch import Launcher, ceil_div
from .pairs import DENSE, clamped_rows, direct_arguments, pair_weights, weight_arguments

SCRATCH_ELEMENTS = 1 << 23


@triton.jit(
    do_not_specialize=[
        "problems", "n", "m", "widths", "own_block", "cross_block", "self_pairs", "differentiate",
        "own_stride", "cross_stride", "cross_row_stride", "cross_column_stride",
    ]
)  # fmt: skip
def redo_kernel(
    a_ptr: tl.tensor, b_ptr: tl.tensor, rates_ptr: tl.tensor, scales_ptr: tl.tensor, where_ptr: tl.tensor,
    own_left_ptr: tl.tensor, own_right_ptr: tl.tensor,
    own_left_groups_ptr: tl.tensor, own_right_groups_ptr: tl.tensor,
    left_ptr: tl.tensor, right_ptr: tl.tensor, left_groups_ptr: tl.tensor, right_groups_ptr: tl.tensor,
    totals_ptr: tl.tensor, scratch_ptr: tl.tensor, gradient_ptr: tl.tensor,
    problems: tl.tensor, n: tl.tensor, m: tl.tensor, features: tl.tensor, widths: tl.tensor,
    own_block: tl.tensor, cross_block: tl.tensor, self_pairs: tl.tensor, differentiate: tl.tensor,
    own_stride: tl.tensor, cross_stride: tl.tensor,
    cross_row_stride: tl.tensor, cross_column_stride: tl.tensor,
    NAME: tl.constexpr, P: tl.constexpr, C: tl.constexpr, SQUARED: tl.constexpr, RADIAL: tl.constexpr,
    WEIGHTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    # A program takes strips of a's rows in turn, against a and then b. Its gradient grows in its own scratch.
    # totals: (problems, n, 2); scratch: (programs, ROWS, features)
    strips = tl.cdiv(n, ROWS)
    scratch_ptr += (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]) * features
    for job in range(tl.program_id(0), problems * strips, tl.num_programs(0)):
        problem, rows = job // strips + 0 * n, job % strips * ROWS + tl.arange(0, ROWS)
        if tl.load(where_ptr + problem) != 0:
            a_rows, started = clamped_rows(problem, rows, n), 0 * n
            for block in tl.static_range(2):
                other_ptr, count = (a_ptr, n) if block == 0 else (b_ptr, m)
                scale, total = tl.load(scales_ptr + block), tl.zeros((ROWS,), tl.float64)
                for first in range(0, count * (own_block if block == 0 else cross_block), COLUMNS):
                    columns = first + tl.arange(0, COLUMNS)
                    b_rows = clamped_rows(problem, columns, count)
                    if block == 0:
                        factors, weights, _ = pair_weights(
                            own_left_ptr, own_right_ptr, own_left_groups_ptr, own_right_groups_ptr,
                            problem, rows, columns, n, n, own_stride, n, 1, WEIGHTS, tl.float64,
                        )  # fmt: skip
                        if WEIGHTS == DENSE:
                            _, mirror, _ = pair_weights(
                                own_left_ptr, own_right_ptr, own_left_groups_ptr, own_right_groups_ptr,
                                problem, rows, columns, n, n, own_stride, 1, n, WEIGHTS, tl.float64,
                            )  # fmt: skip
                            weights = (weights + mirror) / 2
                        weights *= tl.where(rows[:, None] == columns[None, :], self_pairs.to(tl.float64), 1.0)
                    else:
                        factors, weights, _ = pair_weights(
                            left_ptr, right_ptr, left_groups_ptr,
                            right_groups_ptr, problem, rows, columns, n, m,
                            cross_stride, cross_row_stride, cross_column_stride, WEIGHTS, tl.float64,
                        )  # fmt: skip
                    weights *= scale * factors[:, None]
                    t = direct_arguments(
                        a_ptr, other_ptr, a_rows, b_rows, features, 0, features, FEATURES, tl.float64, RADIAL
                    )
                    values, slopes = mixture(t, rates_ptr + problem * widths, widths, NAME, P, C, SQUARED)
                    total += tl.sum(weights * values, 1)
                    coefficients = weights * slopes * (2 - block) * (2 if RADIAL else 1)
                    for start in range(0, features * differentiate, FEATURES):
                        kept = start + tl.arange(0, FEATURES)[None, :]
                        own = tl.load(a_ptr + a_rows[:, None] * features + kept, kept < features, 0.0)
                        other = tl.load(other_ptr + b_rows[:, None] * features + kept, kept < features, 0.0)
                        own, other = own.to(tl.float64)[:, None, :], other.to(tl.float64)[None, :, :]
                        gradient = tl.sum(coefficients[:, :, None] * (own - other if RADIAL else other), 1)
                        gradient += tl.load(scratch_ptr + kept, kept < features * started, 0.0)
                        tl.debug_barrier()
                        tl.store(scratch_ptr + kept, gradient, kept < features)
                        present = (rows[:, None] < n) & (kept < features)
                        tl.store(gradient_ptr + a_rows[:, None] * features + kept, gradient, present)
                    tl.debug_barrier()
                    started = 0 * n + 1
                tl.store(totals_ptr + 2 * a_rows + block, total, rows < n)


def redo(
    launcher: Launcher,
    task: Task,
    sets: tuple[Tensor, Tensor],
    rates: Tensor,
    weights: PairWeights,
    sums: Sums,
    where: Tensor,
) -> Sums:
    if task.per_width:
        single = task._replace(per_width=False)
        each = zip(rates.split(1, 1), sums[0].split(1, 1), strict=True)
        widths = [
            redo(launcher, single, sets, r.contiguous(), weights, (t, None, None), where)[0] for r, t in each
        ]
        return torch.cat(widths, 1), None, None
    (problems, _, features), tiles = sets[0].shape, launcher.tiles("redo")
    scales, total = task.scales(sets[0].shape[1], sets[1].shape[1]), torch.zeros_like(sums[0])
    for side, gradient in enumerate(sums[1:]):
        crosses = bool(scales[AB]) and (side == 0 or gradient is not None)
        if not (scales[side] or crosses):
            continue
        own, other, cross = sets[side], sets[1 - side], weights.block(AB)
        kind, own_pointers, own_strides = weight_arguments(weights.block(side), rates)
        _, pointers, strides = weight_arguments(cross.transposed() if side else cross, rates)
        n, factors = own.shape[1], rates.new_full((2,), scales[side])
        factors[1:].fill_(scales[AB])
        programs = min(
            problems * ceil_div(n, tiles.rows), max(64, SCRATCH_ELEMENTS // (tiles.rows * features))
        )
        scratch = rates if gradient is None else rates.new_empty(programs, tiles.rows, features)
        totals = rates.new_zeros(problems, n, 2)
        launcher(
            redo_kernel, "redo", programs,
            own, other, rates, factors, where, *own_pointers, *pointers,
            totals, scratch, own if gradient is None else gradient,
            problems, n, other.shape[1], features, rates.shape[1],
            int(bool(scales[side])), int(crosses), int(task.self_pairs), int(gradient is not None),
            own_strides[0], *strides, WEIGHTS=kind, **constants(task.profile),
        )  # fmt: skip
        total += totals[:, :, : 2 - side].sum((1, 2)).unsqueeze(1)
    return torch.where(where.unsqueeze(1), total, sums[0]), sums[1], sums[2]
