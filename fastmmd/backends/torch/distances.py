"""Tiles of squared distances: a matrix product, with the pairs it cannot resolve taken directly."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..interface import robust_centre
from . import native
from .products import full_precision, product, symmetric_product

# ‖a‖² + ‖b‖² − 2ab errs by rounding times ‖a‖², so a pair closer than this share of ‖a‖² is redone.
NEAR_FLOAT32 = 0.1
NEAR_FLOAT64 = {torch.float32: 1e-8, torch.float64: 1e-4}  # by the accuracy that the input deserves
DIRECT_FEATURES = 4
CROWDED_SHARE = 1 / 32  # past this share of near pairs, redoing the whole tile is cheaper than gathering
GATHER_ELEMENTS = 1 << 20
SMALL_WORK = 1 << 19  # multiply-adds below which call overhead hides the cost of float64


def direct_distances(a: Tensor, b: Tensor) -> Tensor:
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist").square_()


def redo_pairs(tile: Tensor, near: Tensor, a: Tensor, b: Tensor) -> None:
    """Overwrite the entries listed in `near`, rows of (..., i, j), by direct differences."""
    for chunk in near.split(max(1, GATHER_ELEMENTS // a.shape[-1])):
        *problem, row, column = chunk.unbind(1)
        difference = a[(*problem, row)].to(tile.dtype).sub_(b[(*problem, column)])
        tile[(*problem, row, column)] = difference.square_().sum(-1)


def exact_distances(a: Tensor, b: Tensor) -> Tensor:
    """Float64 squared distances (..., n, m). Off the CPU it reads no value, so it never synchronises."""
    if a.device.type != "cpu" or a.numel() * b.shape[-2] <= SMALL_WORK // 16:
        return direct_distances(a.double(), b.double())
    centre = robust_centre(a).double()
    left, right = a - centre, b - centre
    norms = left.square().sum(-1, keepdim=True)
    tile = (left @ right.mT).mul_(-2).add_(norms).add_(right.square().sum(-1).unsqueeze(-2))
    near = (tile > NEAR_FLOAT64[a.dtype] * norms).logical_not_().nonzero()
    if len(near) > 4 * CROWDED_SHARE * tile.numel():
        return direct_distances(a.double(), b.double())
    redo_pairs(tile, near, a, b)
    return tile


def suits_float32(a: Tensor, b: Tensor, gammas: Tensor) -> bool:
    """Whether problems of this size and kind gain from `Float32Rows` and stay accurate with it."""
    rows = max(a.shape[1], b.shape[1])
    return (
        a.is_cpu
        and a.dtype == torch.float32
        and rows >= 32  # fewer pairs do not average their rounding errors away
        and rows * rows * (a.shape[2] + 32) > SMALL_WORK
        and full_precision()
        and all(1e-20 < gamma < 1e20 for gamma in gammas.flatten().tolist())
    )


def squared_norms(rows: Tensor) -> Tensor:
    # The norm kernel adds in order, so long rows go in pieces to keep its rounding error small.
    piece = next((size for size in (128, 112, 100, 96, 64, 48, 32, 16) if rows.shape[-1] % size == 0), 0)
    if piece:
        return torch.linalg.vector_norm(rows.view(*rows.shape[:-1], -1, piece), dim=-1).square_().sum(-1)
    return torch.cat([part.square().sum(-1) for part in rows.split(1024)])


class Tile(NamedTuple):
    distances: Tensor
    low: float
    high: float
    near: bool  # some pairs may be far closer than their rows are to the centre
    repeats: bool  # and so many that rows are likely to repeat


class Float32Rows:
    """One problem's sets, stacked and centred, as a source of float32 tiles on CPU."""

    def __init__(self, *sets: Tensor) -> None:
        self.sets = sets
        sizes = [len(rows) for rows in sets]
        centre = robust_centre(sets[0])
        self.centred = sets[0].new_empty(sum(sizes), sets[0].shape[1])
        for rows, part in zip(sets, self.centred.split(sizes), strict=True):
            torch.sub(rows, centre, out=part)
        self.norms = squared_norms(self.centred)
        self.finite = self.norms.max().item() < 1e30

    def original(self, span: slice) -> Tensor:
        """The uncentred rows of a span, which lies within one set."""
        first = len(self.sets[0])
        return (
            self.sets[0][span] if span.start < first else self.sets[1][span.start - first : span.stop - first]
        )

    def tile(self, rows: slice, columns: slice) -> Tile:
        """Distances with their bounds. Self-pairs are infinite, which gives them a kernel value of 0."""
        a, b, diagonal = self.original(rows), self.original(columns), rows == columns
        if a.shape[1] <= DIRECT_FEATURES:
            tile = a.new_empty(len(a), len(b))
            low, high, _ = (native.distance_tile if native.library else _subtract)(tile, a, b, diagonal)
            return Tile(tile, low, high, True, low == 0)
        left = self.centred[rows]
        tile = symmetric_product(left) if diagonal else product(left, self.centred[columns].T)
        norms, most_near = (self.norms[rows], self.norms[columns]), int(CROWDED_SHARE * tile.numel())
        expand = native.distance_tile if native.library else _expand
        low, high, near = expand(tile, a, b, diagonal, norms, NEAR_FLOAT32, most_near)
        if near > most_near:
            low, high = _bounds(tile.copy_(exact_distances(a, b)), diagonal)
        return Tile(tile, low, high, near > 0, near > most_near)


def _bounds(tile: Tensor, diagonal: bool) -> tuple[float, float]:
    high = tile.max().item()
    return (tile.fill_diagonal_(math.inf) if diagonal else tile).min().item(), high


def _subtract(tile: Tensor, a: Tensor, b: Tensor, diagonal: bool) -> tuple[float, float, int]:
    """`native.distance_tile` for short rows, in torch ops."""
    a, b = a.T, b.T.contiguous()
    torch.sub(a[0, :, None], b[0], out=tile).square_()
    for feature in range(1, len(a)):
        difference = a[feature, :, None] - b[feature]
        tile.addcmul_(difference, difference)
    return *_bounds(tile, diagonal), 0


def _expand(
    tile: Tensor,
    a: Tensor,
    b: Tensor,
    diagonal: bool,
    norms: tuple[Tensor, Tensor],
    near_share: float,
    most_near: int,
) -> tuple[float, float, int]:
    """`native.distance_tile` from products, in torch ops."""
    high = torch.add(norms[1], tile, alpha=-2, out=tile).add_(norms[0][:, None]).max().item()
    if diagonal:
        tile.fill_diagonal_(math.inf)
    nearest, limits = tile.amin(1), near_share * norms[0]
    suspects = (nearest <= limits).nonzero()[:, 0]
    if not len(suspects):
        return nearest.min().item(), high, 0
    near = (tile[suspects] <= limits[suspects, None]).nonzero()
    if len(near) <= most_near:
        near[:, 0] = suspects[near[:, 0]]
        redo_pairs(tile, near, a, b)
    return tile.min().item(), high, len(near)
