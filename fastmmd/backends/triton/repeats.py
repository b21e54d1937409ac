"""Redoes a float32 pair sum in float64 where the rule in `backends/repeats.py` asks for it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import repeats
from ..interface import BLOCK_SIDES, PairSum
from .distances import clamped_rows, direct_distances, gaussian
from .launch import ceil_div, configure, launch
from .weights import pair_weights, weights_of

PROBE_ROWS, CANCELLED = tl.constexpr(repeats.PROBE_ROWS), tl.constexpr(repeats.CANCELLED)
ALIKE, FLAT = tl.constexpr(repeats.ALIKE), tl.constexpr(repeats.FLAT)


@triton.jit
def rows_repeat(
    ptr: tl.tensor, picks_ptr: tl.tensor, weighted: tl.tensor, problem: tl.tensor,
    count: tl.tensor, features: tl.tensor, gamma: tl.tensor, sigmas: tl.tensor, FEATURES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    probe = tl.arange(0, PROBE_ROWS)
    picks = (2 * probe + 1).to(tl.int64) * count // (2 * PROBE_ROWS)
    if weighted != 0:
        picks = tl.load(picks_ptr + problem * PROBE_ROWS + probe)
    rows = clamped_rows(problem, picks, count)
    distances = tl.zeros((PROBE_ROWS, PROBE_ROWS), tl.float32)
    first, possible = count * 0, count > 0
    while (first < features) & possible:  # Most data differ in their first few features.
        stop = tl.minimum(first + 8 * FEATURES, features)
        distances += direct_distances(ptr, ptr, rows, rows, features, first, stop, FEATURES, tl.float32)
        alike = tl.sum((distances * gamma < ALIKE).to(tl.int32)) - PROBE_ROWS
        first, possible = stop, (alike >= PROBE_ROWS) | (tl.max(distances) * gamma < (sigmas - 1) * FLAT)
    return possible


@triton.jit(do_not_specialize=["n", "m", "sigmas", "outputs", "weighted", "whole"])
def find_repeats_kernel(
    a_ptr: tl.tensor, b_ptr: tl.tensor, a_picks_ptr: tl.tensor, b_picks_ptr: tl.tensor,
    gammas_ptr: tl.tensor, scales_ptr: tl.tensor, sums_ptr: tl.tensor, found_ptr: tl.tensor,
    n: tl.tensor, m: tl.tensor, features: tl.tensor, sigmas: tl.tensor, outputs: tl.tensor,
    weighted: tl.tensor, whole: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    # sums: (problems, 3, outputs); found: (problems, outputs). Bit k of `weighted` is for set k.
    problem, output = tl.program_id(0) // outputs, tl.program_id(0) % outputs
    blocks = tl.arange(0, 4)
    terms = tl.load(sums_ptr + (problem * 3 + blocks) * outputs + output, blocks < 3, 0.0)
    terms *= tl.load(scales_ptr + problem * 3 + blocks, blocks < 3, 0.0)
    found = n * 0
    # The caller of a lone block may yet subtract another from it.
    # The constant comes last, or Triton 3.8's interpreter takes the product for a constant too.
    if (whole == 0) | (tl.abs(tl.sum(terms)) < tl.sum(tl.abs(terms)) * CANCELLED):
        narrowest = tl.load(gammas_ptr + problem * sigmas)
        for sigma in range(1, sigmas):
            narrowest = tl.maximum(narrowest, tl.load(gammas_ptr + problem * sigmas + sigma))
        in_a = rows_repeat(
            a_ptr, a_picks_ptr, weighted & 1, problem, n, features, narrowest, sigmas, FEATURES
        )
        in_b = rows_repeat(
            b_ptr, b_picks_ptr, weighted & 2, problem, m, features, narrowest, sigmas, FEATURES
        )
        found = (in_a | in_b).to(tl.int32)
    tl.store(found_ptr + tl.program_id(0), found)


@triton.jit(do_not_specialize=["kind", "n", "m", "sigmas", "outputs", "block", "strips", "self_pairs"])
def strip_sums_kernel(
    a_ptr: tl.tensor, b_ptr: tl.tensor, row_weights_ptr: tl.tensor, column_weights_ptr: tl.tensor,
    row_groups_ptr: tl.tensor, column_groups_ptr: tl.tensor, dense_ptr: tl.tensor,
    gammas_ptr: tl.tensor, found_ptr: tl.tensor, sums_ptr: tl.tensor, strips_ptr: tl.tensor,
    kind: tl.tensor, n: tl.tensor, m: tl.tensor, features: tl.tensor, sigmas: tl.tensor, outputs: tl.tensor,
    block: tl.tensor, strips: tl.tensor, self_pairs: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    # A program owns ROWS rows of one block. strips: (problems, 3, outputs, strips)
    strip, result = tl.program_id(0) % strips, tl.program_id(0) // strips
    problem, output = result // outputs, result % outputs
    place = (problem.to(tl.int64) * 3 + block) * outputs + output
    total = tl.where(strip == 0, tl.load(sums_ptr + place), 0.0)
    if tl.load(found_ptr + result) != 0:
        rows = strip * ROWS + tl.arange(0, ROWS)
        terms = tl.zeros((ROWS, COLUMNS), tl.float64)
        for left in range(0, tl.where(strip * ROWS < n, m, 0), COLUMNS):
            columns = left + tl.arange(0, COLUMNS)
            distances = direct_distances(
                a_ptr, b_ptr, clamped_rows(problem, rows, n), clamped_rows(problem, columns, m),
                features, 0, features, FEATURES, tl.float64,
            )  # fmt: skip
            weights = pair_weights(
                row_weights_ptr, column_weights_ptr, row_groups_ptr, column_groups_ptr, dense_ptr, kind,
                problem, rows[:, None], columns[None, :], n, m, block != 2, 0, self_pairs,
            ).to(tl.float64)  # fmt: skip
            for sigma in range(output, output + sigmas // outputs):
                terms += weights * gaussian(distances, tl.load(gammas_ptr + problem * sigmas + sigma))
        total = tl.sum(terms)
    tl.store(strips_ptr + place * strips + strip, total)


def redo_if_errors_add_up(task: PairSum, sums: Tensor) -> Tensor:
    """The kernels are always launched, and pass `sums` on unless the rule applies."""
    a, b = task.sets
    (problems, n, features), m, sigmas = a.shape, b.shape[1], task.gammas.shape[1]
    weights, picks = weights_of(task), [repeats.weighted_probe(task, side) for side in (0, 1)]
    found = a.new_empty(problems, task.outputs, dtype=torch.int32)
    launch(
        find_repeats_kernel, configure("find_repeats", "direct", a.device), found.numel(),
        a, b, *(weights.groups[0] if rows is None else rows for rows in picks),
        task.gammas, task.scales, sums, found, n, m, features, sigmas, task.outputs,
        (picks[0] is not None) + 2 * (picks[1] is not None), int(len(task.blocks) == 3),
    )  # fmt: skip
    config = configure("strip_sums", "float64", a.device)
    strips = sums.new_zeros(*sums.shape, ceil_div(max(n, m), config.tiles.rows))
    for block in task.blocks:
        left, right = BLOCK_SIDES[block]
        launch(
            strip_sums_kernel, config, found.numel() * strips.shape[3],
            task.sets[left], task.sets[right], weights.rows[left], weights.rows[right],
            weights.groups[left], weights.groups[right], weights.dense[block],
            task.gammas, found, sums, strips, weights.kind, (n, m)[left], (n, m)[right], features,
            sigmas, task.outputs, block, strips.shape[3], int(task.self_pairs),
        )  # fmt: skip
    return strips.sum(3)
