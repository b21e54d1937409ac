"""The pair sum for many rows, a bounded panel at a time, with symmetric blocks computed once."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import AB, BLOCK_SIDES, PairSum, PairSumResult, cancellation_limit, spans, tile_pairs
from .direct_gradient import direct_gradient
from .distances import distance_tile, gaussian, prepare
from .launch import ceil_div, configure, dot_precision, launch, variant_for
from .panel_gradient import PanelGradient
from .repeats import redo_if_errors_add_up
from .weights import pair_weights, weights_of

PANEL_PAIRS = 1 << 25  # 128 MB of coefficients


@triton.jit(
    do_not_specialize=[
        "kind", "n", "m", "sigmas", "top", "left", "down", "across",
        "symmetric", "self_pairs", "per_sigma", "moment", "keep",
    ]
)  # fmt: skip
def tile_sums_kernel(
    a_ptr: tl.tensor, a_centred_ptr: tl.tensor, a_norms_ptr: tl.tensor,
    b_ptr: tl.tensor, b_centred_ptr: tl.tensor, b_norms_ptr: tl.tensor,
    row_weights_ptr: tl.tensor, column_weights_ptr: tl.tensor, row_groups_ptr: tl.tensor,
    column_groups_ptr: tl.tensor, dense_ptr: tl.tensor,
    gammas_ptr: tl.tensor, slopes_ptr: tl.tensor, sums_ptr: tl.tensor, panel_ptr: tl.tensor,
    kind: tl.tensor, n: tl.tensor, m: tl.tensor, features: tl.tensor, sigmas: tl.tensor,
    top: tl.tensor, left: tl.tensor, down: tl.tensor, across: tl.tensor, panel_side: tl.tensor,
    symmetric: tl.tensor, self_pairs: tl.tensor, per_sigma: tl.tensor, moment: tl.tensor, keep: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr,
    DOT: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    # One tile of the panel that starts at (top, left) and is `down` × `across` tiles.
    # sums: (problems, tiles a side, tiles a side, outputs); panel: (problems, panel_side, panel_side)
    tl.static_assert(ROWS == COLUMNS)
    problem = tl.program_id(0) // (down * across)
    tile_row, tile_column = tl.program_id(0) // across % down, tl.program_id(0) % across
    lean = left + tile_column * COLUMNS - top - tile_row * ROWS
    if (symmetric == 0) | (lean >= 0):
        panel_rows = tile_row * ROWS + tl.arange(0, ROWS)
        panel_columns = tile_column * COLUMNS + tl.arange(0, COLUMNS)
        rows, columns = top + panel_rows, left + panel_columns
        distances = distance_tile(
            a_ptr, a_centred_ptr, a_norms_ptr, b_ptr, b_centred_ptr, b_norms_ptr,
            problem, rows, columns, n, m, features, symmetric, FEATURES, DOT, PRECISION,
        )  # fmt: skip
        distances = tl.where((rows[:, None] < n) & (columns[None, :] < m), distances, 0.0)
        weights = pair_weights(
            row_weights_ptr, column_weights_ptr, row_groups_ptr, column_groups_ptr, dense_ptr, kind,
            problem, rows[:, None], columns[None, :], n, m, symmetric, 0, self_pairs,
        )  # fmt: skip
        if moment != 0:  # never asked for together with coefficients
            weights *= tl.minimum(distances, 3e38)
        mirrored = (symmetric != 0) & (lean > 0)
        copies = tl.where(mirrored, 2.0, 1.0)

        tiles = panel_side // ROWS
        sums_ptr += ((problem.to(tl.int64) * tiles + tile_row) * tiles + tile_column) * tl.where(
            per_sigma != 0, sigmas, 1
        )
        mixture, slope = tl.zeros_like(distances), tl.zeros_like(distances)
        for sigma in range(sigmas):
            values = gaussian(distances, tl.load(gammas_ptr + problem * sigmas + sigma))
            mixture += values
            if DOT:
                slope += tl.load(slopes_ptr + problem * sigmas + sigma).to(tl.float32) * values
            if per_sigma != 0:
                add_tile_sum(sums_ptr + sigma, weights * values, copies)
        if per_sigma == 0:
            add_tile_sum(sums_ptr, weights * mixture, copies)

        if DOT and keep != 0:
            # Equal rows pull with exactly no force, which r·z − C·z would only approximate.
            coefficients = tl.where(distances == 0, 0.0, weights * slope)
            panel_ptr += problem.to(tl.int64) * panel_side * panel_side
            tl.store(panel_ptr + panel_rows[:, None] * panel_side + panel_columns[None, :], coefficients)
            if mirrored & (top == left):
                tl.store(panel_ptr + panel_columns[None, :] * panel_side + panel_rows[:, None], coefficients)


@triton.jit
def add_tile_sum(ptr: tl.tensor, terms: tl.tensor, copies: tl.tensor) -> None:
    """Each slot has one owner in a launch, so the order of additions is fixed and no atomics are needed."""
    before = tl.load(ptr)
    total = before + copies * tl.sum(tl.sum(terms, 1).to(tl.float64), 0)
    tl.debug_barrier()
    tl.store(ptr, total)


def pair_sum(task: PairSum) -> PairSumResult:
    variant = variant_for(task.sets[0])
    sums, attempts = _sweep_panels(task, variant)
    guarded = variant != "float64" and task.precision != "tf32"
    if guarded and not task.moment:
        sums = redo_if_errors_add_up(task, sums)
    gradients: list[Tensor | None] = [None, None]
    for side in (0, 1):
        if not task.wanted[side]:
            continue
        gradient, terms = attempts[side] if variant == "dot" else direct_gradient(task, side, variant)
        if guarded:
            # The float64 kernel is always launched, and returns at once unless the gradient cancelled.
            limit = cancellation_limit(sum(rows.shape[1] for rows in task.sets) if variant == "dot" else 1)
            sound = torch.linalg.vector_norm(gradient, dim=(1, 2)) >= limit * terms
            direct_gradient(task, side, "float64", skip=sound.int(), gradient=gradient)
        gradients[side] = gradient
    return PairSumResult(sums, gradients)


def _sweep_panels(task: PairSum, variant: str) -> tuple[Tensor, dict[int, tuple[Tensor, Tensor]]]:
    """The sums and, in the dot variant, each wanted gradient with the size of its terms."""
    a = task.sets[0]
    problems, _, features = a.shape
    config = configure("tile_sums", variant, a.device)
    tile = config.tiles.rows
    longest = max(tile, math.isqrt(PANEL_PAIRS // problems) // tile * tile)
    pieces = [spans(0, rows.shape[1], longest, tile) for rows in task.sets]
    panel_side = ceil_div(max(side[0].stop for side in pieces), tile) * tile
    sets, weights, slopes = prepare(*task.sets, variant), weights_of(task), task.slopes
    builders = {
        side: PanelGradient(sets[side], panel_side, task.precision)
        for side in (0, 1)
        if task.wanted[side] and variant == "dot"
    }
    panel = a.new_empty(problems, panel_side, panel_side) if builders else a
    sums = task.gammas.new_zeros(3, problems, (panel_side // tile) ** 2, task.outputs)
    for block in task.blocks:
        left, right = BLOCK_SIDES[block]
        factors = task.scales[:, block] * (-2.0 if block == AB else -4.0)
        for rows, columns in tile_pairs(pieces[left], pieces[right], block != AB):
            down, across = (ceil_div(span.stop - span.start, tile) for span in (rows, columns))
            launch(
                tile_sums_kernel, config, problems * down * across,
                *sets[left], *sets[right], weights.rows[left], weights.rows[right],
                weights.groups[left], weights.groups[right], weights.dense[block],
                task.gammas, slopes, sums[block], panel, weights.kind,
                task.sets[left].shape[1], task.sets[right].shape[1], features, task.gammas.shape[1],
                rows.start, columns.start, down, across, panel_side, int(block != AB), int(task.self_pairs),
                int(task.per_sigma), int(task.moment), int(left in builders or right in builders),
                DOT=variant == "dot", PRECISION=dot_precision(task.precision, a.device),
            )  # fmt: skip
            if left in builders:
                builders[left].add(panel, rows, sets[right], columns, factors, transposed=False)
            if right in builders and (block == AB or rows != columns):
                builders[right].add(panel, columns, sets[left], rows, factors, transposed=True)
    return sums.sum(2).transpose(0, 1).contiguous(), {
        side: builder.finish() for side, builder in builders.items()
    }
