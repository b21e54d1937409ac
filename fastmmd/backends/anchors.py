"""Rows as short residuals from a few anchors, so that products resolve the distances inside a cluster.

With z = c + r, for rows i and j of the anchors g and h,

    ‖z_i − z_j‖² = row_offsets[i, h] + column_offsets[g, j] − 2 r_i·r_j,

and no term is much larger than the result. Anchor 0 is the mean, which is all that plain data needs.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import tolerances

MOST_SAMPLE_ROWS = 96  # of each set
MOST_ANCHORS, FIXED_ANCHORS = 48, 16  # where the host may look at the data, and where it may not


class Panel(NamedTuple):
    """Consecutive rows of a set. Direct differences need the first field alone."""

    rows: Tensor
    residuals: Tensor | None = None
    operand: Tensor | None = None  # the residuals and, if there are several anchors, one-hot columns for them
    norms: Tensor | None = None  # squared, of the residuals
    anchors: Tensor | None = None  # int64 (P, rows); None if there is only one
    row_offsets: Tensor | None = None  # (P, rows, K)
    column_offsets: Tensor | None = None  # (P, K, rows)
    halves: Tensor | None = None  # the residuals in float16 parts, over `scales`
    scales: Tensor | None = None


def robust_centre(samples: Tensor) -> Tensor:
    """A (..., 1, D) point amid the rows that no few outliers can move: a median of three medians of three."""
    count = samples.shape[-2]
    if count < 9:
        return samples[..., count // 2 : count // 2 + 1, :]
    picked = samples[..., : count // 9 * 9 : count // 9, :]
    for _ in range(2):
        first, second, third = picked.chunk(3, dim=-2)
        picked = torch.minimum(torch.maximum(third, first.minimum(second)), first.maximum(second))
    return picked


def scattered_rows(rows: Tensor, count: int) -> Tensor:
    """`count` rows at golden-ratio steps, which no period in the data can match."""
    total = rows.shape[1]
    step = round(total * 0.618)
    while math.gcd(step, total) != 1:
        step += 1
    return rows.index_select(1, torch.arange(0, count * step, step, device=rows.device).remainder_(total))


def take_rows(table: Tensor, indices: Tensor) -> Tensor:
    if len(table) == 1:
        return table.index_select(1, indices[0])
    return table[torch.arange(len(table), device=table.device)[:, None], indices]


def squared_norms(rows: Tensor) -> Tensor:
    # The norm kernel adds in order, so long rows go in pieces to keep its rounding error small.
    piece = next((size for size in (128, 112, 100, 96, 64, 48, 32, 16) if rows.shape[-1] % size == 0), 0)
    if piece:
        return torch.linalg.vector_norm(rows.unflatten(-1, (-1, piece)), dim=-1).square_().sum(-1)
    return rows.square().sum(-1)


class Anchors:
    """The anchors of some problems, from a sample of their rows."""

    def __init__(self, sets: tuple[Tensor, ...], radial: bool, may_read: bool) -> None:
        self.radial = radial
        counts = [min(rows.shape[1], max(32, rows.shape[1] // 16), MOST_SAMPLE_ROWS) for rows in sets]
        sample = torch.cat([scattered_rows(*pair) for pair in zip(sets, counts, strict=True)], 1)
        huge = torch.finfo(sample.dtype).max ** 0.4
        sample = sample.nan_to_num_(0).clamp_(-huge, huge)  # A bad row must spoil no pairs but its own.
        self.points = _trimmed_mean(sample)
        if radial and (clusters := _clusters(sample, self.points, may_read)) is not None:
            self.points = torch.cat([self.points, clusters], 1)
            self.moved = self.points - self.points[:, :1]
            self.gaps = torch.cdist(self.moved, self.moved, compute_mode="donot_use_mm_for_euclid_dist") ** 2
        self.count = self.points.shape[1]

    def refill(self, known: Panel, rows: Tensor) -> Panel:
        """A panel again, from its small parts, in a few launches."""
        if known.anchors is None:
            residuals = rows - self.points
            return known._replace(rows=rows, residuals=residuals, operand=residuals)
        operand = rows.new_empty(*rows.shape[:2], rows.shape[2] + self.count)
        return known._replace(rows=rows, residuals=self._fill(operand, rows, known.anchors), operand=operand)

    def _fill(self, operand: Tensor, rows: Tensor, anchors: Tensor) -> Tensor:
        residuals, hot = operand.tensor_split([rows.shape[2]], 2)
        hot.zero_().scatter_(2, anchors.unsqueeze(2), 1.0)
        if rows.is_cpu and len(rows) == 1:  # spares a copy as large as the rows
            torch.index_select(self.points[0], 0, anchors[0], out=residuals[0])
            return torch.sub(rows, residuals, out=residuals)
        return torch.sub(rows, take_rows(self.points, anchors), out=residuals)

    def panel(self, rows: Tensor) -> Panel:
        features = rows.shape[2]
        operand = rows.new_empty(*rows.shape[:2], features + self.count * (self.count > 1))
        residuals = torch.sub(rows, self.points[:, :1], out=operand[:, :, :features])
        norms = squared_norms(residuals)
        if not self.radial:  # a·b = r_i·r_j + (r_i·c + c·c) + r_j·c
            shifts, square = residuals @ self.points.mT, self.points.square().sum(2)
            across, down = shifts + square.unsqueeze(2), shifts.mT.contiguous()
            return Panel(rows, residuals, residuals, norms + square / 8, None, across, down)
        if self.count == 1:
            return Panel(rows, residuals, residuals, norms, None, norms.unsqueeze(2), norms.unsqueeze(1))
        distances = torch.baddbmm(self.gaps[:, :1] + norms.unsqueeze(2), residuals, self.moved.mT, alpha=-2)
        distances[:, :, 0] *= tolerances.NEARER
        self._fill(operand, rows, anchors := distances.argmin(2))
        norms, shifts = squared_norms(residuals), residuals @ self.moved.mT
        offsets = torch.add(norms.unsqueeze(2), shifts.gather(2, anchors.unsqueeze(2)) - shifts, alpha=2)
        row_offsets = offsets + take_rows(self.gaps, anchors)
        return Panel(rows, residuals, operand, norms, anchors, row_offsets, offsets.mT.contiguous())


def _trimmed_mean(sample: Tensor) -> Tensor:
    centre = robust_centre(sample)
    moved = sample - centre
    sizes = torch.linalg.vector_norm(moved, dim=2).unsqueeze(1)
    kept = (sizes <= 4 * sizes.sort(2).values[:, :, 3 * sizes.shape[2] // 4, None]).to(sample.dtype)
    return torch.baddbmm(centre, kept / kept.sum(2, keepdim=True), moved)


def _clusters(sample: Tensor, mean: Tensor, may_read: bool) -> Tensor | None:
    """The means of the sample's largest clusters. Places that are left over hold `mean`."""
    moved, size = sample - mean, sample.shape[1]
    products = moved @ moved.mT
    norms = products.diagonal(dim1=1, dim2=2).unsqueeze(2)
    near = torch.add(norms.mT, products, alpha=-2) <= (tolerances.CLUSTER - 1) * norms
    if may_read and int(near.count_nonzero()) <= len(near) * (size + tolerances.CROWDED * size * size):
        return None
    first, numbers = near.byte().argmax(2), torch.arange(size, device=sample.device)
    sizes, leaders = (near.sum(2) * (first == numbers)).sort(dim=1, descending=True, stable=True)
    count = FIXED_ANCHORS - 1
    if may_read:  # Among many clusters, a lone row of the sample most likely stands for one more.
        clustered, lone = (int(found.sum(1).max()) for found in (sizes > 1, sizes == 1))
        count = min(MOST_ANCHORS - 1, clustered + lone * (4 * lone < size))
    sizes, leaders = sizes[:, :count, None], leaders[:, :count]
    members = (first.unsqueeze(1) == leaders.unsqueeze(2)).to(sample.dtype)
    shares = members / members.sum(2, keepdim=True)
    # Taken from the leader, the mean of equal rows is exactly that row.
    means = torch.baddbmm(take_rows(sample, leaders), shares, sample - take_rows(sample, first))
    return torch.where(sizes > 0, means, mean)
