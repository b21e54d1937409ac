"""Whether float32 rounding errors add up in a set, where they would otherwise average out."""

import torch
from torch import Tensor

from .anchors import scattered_rows, take_rows
from .tasks import BlockWeights, Profile
from .tolerances import ALIKE, ALIKE_PER_WIDTH, FLAT_PER_WIDTH, PROBE_ROWS


def rounds_alike(profile: Profile, rows: Tensor, rates: Tensor, weights: BlockWeights) -> Tensor:
    """For each problem: do a few distinct rows carry the set's weight, or is the kernel flat over it?"""
    probe = _probe(rows, weights)
    if rows.is_cpu and len(rows) == 1:  # a tenth of the time
        distances = torch.pdist(probe[0]).square_().unsqueeze(0)
    else:
        first, second = torch.triu_indices(PROBE_ROWS, PROBE_ROWS, 1, device=rows.device)
        distances = (
            torch.cdist(probe, probe, compute_mode="donot_use_mm_for_euclid_dist")[:, first, second] ** 2
        )
    if profile.traits.bounded:
        distances = distances * rates.amax(1, keepdim=True)
    else:  # Such a kernel has no width, and rounds relative to its own size.
        sizes = distances if profile.radial else probe.square().sum(2)
        distances = distances / sizes.amax(1, keepdim=True).clamp(min=1e-30)
    more = rates.shape[1] - 1
    repeated = (distances < ALIKE + ALIKE_PER_WIDTH * more).sum(1) >= PROBE_ROWS // 2
    return repeated | (distances.amax(1) < FLAT_PER_WIDTH * more)


def _probe(rows: Tensor, weights: BlockWeights) -> Tensor:
    """Rows at even steps of the set's weight."""
    sizes = weights.left if weights.matrix is None else weights.matrix.diagonal(dim1=1, dim2=2)
    if sizes is None or sizes.shape[1] != rows.shape[1]:
        return scattered_rows(rows, PROBE_ROWS)
    # Integers, because a card adds floats up in no fixed order.
    reached = (sizes.abs() / sizes.abs().sum(1, keepdim=True) * (PROBE_ROWS << 32)).long().cumsum(1)
    steps = torch.arange(1 << 31, PROBE_ROWS << 32, 1 << 32, device=rows.device).repeat(len(rows), 1)
    return take_rows(rows, torch.searchsorted(reached, steps).clamp_(max=rows.shape[1] - 1))
