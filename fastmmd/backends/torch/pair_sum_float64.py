"""The pair sum in float64 tiles: any device, many problems at once, no value read by the host."""

import math

import torch
from torch import Tensor

from ..interface import AB, BLOCK_SIDES, PairSum, PairSumResult, robust_centre, spans, tile_pairs
from .distances import exact_distances

CPU_TILE_SIDE, DEVICE_TILE_SIDE = 384, 1536


def tile_side(device: torch.device) -> int:
    return CPU_TILE_SIDE if device.type == "cpu" else DEVICE_TILE_SIDE


def problem_spans(a: Tensor, b: Tensor, problems: slice = slice(None)) -> list[slice]:
    """Runs of problems whose tiles together are about the size of one full tile."""
    side = tile_side(a.device)
    rows = min(side, max(a.shape[1], b.shape[1]))
    start, stop, _ = problems.indices(len(a))
    return spans(start, stop, max(1, side * side // (rows * max(rows, a.shape[2] // 8))))


def exponentials(distances: Tensor, gammas: Tensor) -> Tensor:
    """(P, n, m) distances and (P, S) gammas to (P, S, n, m) kernel values, without subnormal ones."""
    return torch.threshold_(distances.unsqueeze(1) * -gammas[:, :, None, None], -600.0, -math.inf).exp_()


def float64_pair_sum(task: PairSum, problems: slice) -> PairSumResult:
    """The result for a run of problems. Self-pairs are left to the caller."""
    sets = [rows[problems] for rows in task.sets]
    gammas, slopes, scales = task.gammas[problems], task.slopes[problems], task.scales[problems]
    centre = robust_centre(sets[0]).double()
    sums = gammas.new_zeros(len(gammas), 3, task.outputs)
    gradients = [
        torch.zeros_like(rows, dtype=torch.float64) if wanted else None
        for rows, wanted in zip(sets, task.wanted, strict=True)
    ]
    pieces = [spans(0, rows.shape[1], tile_side(rows.device)) for rows in sets]
    for block in task.blocks:
        left, right = BLOCK_SIDES[block]
        for rows, columns in tile_pairs(pieces[left], pieces[right], block != AB):
            a, b = sets[left][:, rows], sets[right][:, columns]
            on_diagonal = block != AB and rows == columns
            distances = exact_distances(a, b)
            values = exponentials(distances, gammas)
            if on_diagonal:
                values.diagonal(dim1=2, dim2=3).mul_(0)  # keeps the NaN that marks a non-finite row
            if (weights := task.weights(block, problems, rows, columns)) is not None:
                values *= weights.unsqueeze(1)
            terms = values * distances.clamp(max=1e300).unsqueeze(1) if task.moment else values
            total = terms.sum((2, 3)) if task.per_sigma else terms.sum((1, 2, 3)).unsqueeze(1)
            sums[:, block].add_(total, alpha=1 if block == AB or on_diagonal else 2)
            if not (task.wanted[left] or task.wanted[right]):
                continue
            factors = slopes * scales[:, block, None] * (-2.0 if block == AB else -4.0)
            coefficients = (factors.unsqueeze(1) @ values.flatten(2)).view_as(distances)
            coefficients.masked_fill_(distances == 0, 0)  # equal rows pull with exactly no force
            a, b = a - centre, b - centre
            if (gradient := gradients[left]) is not None:
                _push(gradient[:, rows], coefficients, a, b)
            if (gradient := gradients[right]) is not None and not on_diagonal:
                _push(gradient[:, columns], coefficients.mT, b, a)
    return PairSumResult(sums, [g if g is None else g.to(sets[0].dtype) for g in gradients])


def _push(gradient: Tensor, coefficients: Tensor, own: Tensor, other: Tensor) -> None:
    gradient.add_(torch.baddbmm(own * coefficients.sum(2, keepdim=True), coefficients, other, alpha=-1))
