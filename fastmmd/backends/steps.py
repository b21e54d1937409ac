"""What the tiled algorithm asks of a device, and the answer in plain torch ops.

The C++ and Triton steps override `values` and `sums`. They leave to this twin the profiles that they lack.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import _flush_exponent as flush_exponent
from . import tolerances
from .anchors import Panel, take_rows
from .tasks import BlockWeights, PairWeights, Profile, Sums, Task

GATHER_ELEMENTS = 1 << 20
MOST_GATHERED = 1 / 16  # share of a tile past which taking all of it directly is cheaper


class Tile(NamedTuple):
    profile: Profile
    rates: Tensor
    left: Panel
    right: Panel
    products: Tensor | None  # of the residuals; None asks for direct differences
    diagonal: bool  # row i and column i are the same row
    self_pairs: bool = True

    def room(self, reuse: bool = True) -> Tensor:
        """For its values: in place of its products, if they may be lost."""
        if reuse and self.products is not None:
            return self.products
        return self.left.rows.new_empty(*self.left.rows.shape[:2], self.right.rows.shape[1])


class TileSums(NamedTuple):
    """In float64. With C = w · F′, and all but the total only for a gradient."""

    total: Tensor  # (P,) Σ w F
    squares: Tensor | None = None  # (P,) Σ C² (t + the norms): the size of the gradient's terms
    rows: Tensor | None = None  # (P, n, 1) Σ_j C; with direct differences (P, n, D) Σ_j C (a_i − b_j)
    columns: Tensor | None = None  # likewise, if asked for


class Steps:
    may_read = True  # whether the host may look at values, which on a card would synchronise
    direct = False
    halves = False

    def __init__(self, side: int) -> None:
        self.side = side

    @property
    def uses_room(self) -> bool:
        """Whether `products` writes into the result that it is given."""
        return not (self.direct or self.halves)

    def panel_rows(self, features: int, dtype: torch.dtype) -> int:
        return self.side

    def prepare(self, panel: Panel) -> Panel:
        return panel

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right

    def products(self, left: Panel, right: Panel, result: Tensor) -> Tensor:
        """Of the residuals. `result` is there to be used, as fresh memory is slow on CPU."""
        assert left.residuals is not None and right.residuals is not None
        return torch.bmm(left.residuals, right.residuals.mT, out=result)

    def add_product(self, total: Tensor, left: Tensor, right: Tensor, factor: float) -> None:
        total.baddbmm_(left, right, alpha=factor)

    def redo(
        self,
        task: Task,
        sets: tuple[Tensor, Tensor],
        rates: Tensor,
        weights: PairWeights,
        sums: Sums,
        where: Tensor,
    ) -> Sums:
        """`sums`, with the problems marked in `where` formed again in float64 and no value read."""
        raise NotImplementedError

    def values(self, tile: Tile, target: Tensor) -> None:
        """Write F(t) to `target`, which may be the products."""
        target.copy_(_evaluate(self._arguments(tile), tile, False)[0])

    def margins(self, tile: Tile, columns: bool) -> tuple[Tensor, Tensor | None]:
        """The float64 sums of F(t) over each row and, if asked, over each column."""
        self.values(tile, values := tile.room())
        if tile.diagonal and not tile.self_pairs:
            values.diagonal(dim1=1, dim2=2).mul_(0)
        return wide_sum(values, 2), wide_sum(values, 1) if columns else None

    def sums(self, tile: Tile, weights: BlockWeights, rows: bool, columns: bool) -> TileSums:
        """Weigh the tile. If the `rows` or `columns` need a gradient, C takes the place of the products."""
        t, w, profile = self._arguments(tile), weights.dense(), tile.profile
        terms, slopes = _evaluate(t, tile, rows or columns)
        if tile.diagonal and not tile.self_pairs:
            terms.diagonal(dim1=1, dim2=2).mul_(0)  # keeps the NaN that marks a non-finite row
        total = wide_sum(terms if w is None else terms * w, 2).sum(1)
        if slopes is None:
            return TileSums(total)
        left, right, coefficients = tile.left, tile.right, tile.products
        assert coefficients is not None and left.norms is not None and right.norms is not None
        torch.mul(
            slopes, t.sign() if profile.radial else 1, out=coefficients
        )  # Equal rows pull with no force.
        if w is not None:
            coefficients *= w
        if tile.diagonal and not tile.self_pairs:
            coefficients.diagonal(dim1=1, dim2=2).zero_()
        sizes = t.add_(left.norms.unsqueeze(2)) if profile.radial else t.copy_(left.norms.unsqueeze(2))
        squares = (
            sizes.add_(right.norms.unsqueeze(1)).mul_(coefficients).mul_(coefficients).sum((1, 2)).double()
        )
        column_sums = wide_sum(coefficients, 1).unsqueeze(2) if columns else None
        return TileSums(total, squares, wide_sum(coefficients, 2).unsqueeze(2), column_sums)

    def _arguments(self, tile: Tile) -> Tensor:
        """t, accurate relative to itself. The products are left as they are."""
        left, right = tile.left, tile.right
        if tile.profile.radial and not left.rows.is_cpu:  # Finding near pairs would synchronise.
            return _direct_distances(left.rows, right.rows)
        assert tile.products is not None and left.row_offsets is not None and right.column_offsets is not None
        across, down = left.row_offsets, right.column_offsets
        if left.anchors is not None and right.anchors is not None:
            across, down = take_rows(across.mT, right.anchors).mT, take_rows(down, left.anchors)
        t = torch.add(down, tile.products, alpha=-2 if tile.profile.radial else 1).add_(across)
        return _repaired(t, tile) if tile.profile.radial else t


class CompiledSteps(Steps):
    """Steps with fused code for the value and slope of the formulas marked `compiled`."""

    def fused_values(self, tile: Tile, target: Tensor) -> None:
        raise NotImplementedError

    def fused_sums(self, tile: Tile, weights: BlockWeights, rows: bool, columns: bool) -> TileSums:
        raise NotImplementedError

    def values(self, tile: Tile, target: Tensor) -> None:
        fused = tile.profile.traits.compiled and tile.profile.order <= 1
        (self.fused_values if fused else super().values)(tile, target)

    def sums(self, tile: Tile, weights: BlockWeights, rows: bool, columns: bool) -> TileSums:
        fused = tile.profile.traits.compiled and tile.profile.order == 0
        return (self.fused_sums if fused else super().sums)(tile, weights, rows, columns)

    def _arguments(self, tile: Tile) -> Tensor:
        t = tile.room(reuse=False)
        ones = tile.rates.new_ones(len(t), 1)
        self.fused_values(tile._replace(profile=tile.profile.identity(), rates=ones), t)
        return t


def harmless_exponent(profile: Profile, dtype: torch.dtype) -> float:
    """The rate · t under which a near pair needs no repair."""
    forgiving = profile.traits.bounded and profile.traits.smooth and dtype == torch.float32
    return tolerances.HARMLESS / max(1.0, abs(profile.exponent)) if forgiving else 0.0


def _direct_distances(a: Tensor, b: Tensor) -> Tensor:
    return (
        torch.cdist(a.double(), b.double(), compute_mode="donot_use_mm_for_euclid_dist").square_().to(a.dtype)
    )


def wide_sum(terms: Tensor, axis: int) -> Tensor:
    """As good as a sum in float64, and quicker: float32 first adds 16 terms at a time."""
    if terms.shape[axis] % 16 == 0:
        terms = terms.unflatten(axis, (16, -1)).sum(axis)
    return terms.sum(axis, dtype=torch.float64)


def _evaluate(t: Tensor, tile: Tile, differentiate: bool) -> tuple[Tensor, Tensor | None]:
    if tile.profile == Profile("gaussian") and t.is_cpu and len(t) == 1:
        return _gaussians(t, tile, differentiate)
    slopes = tile.profile.slope().evaluate(t, tile.rates) if differentiate else None
    return tile.profile.evaluate(t, tile.rates), slopes


def _gaussians(t: Tensor, tile: Tile, differentiate: bool) -> tuple[Tensor, Tensor | None]:
    """What `Profile.evaluate` gives for one problem's value and slope, in a third of the passes."""
    rates, lost = sorted(tile.rates[0].tolist()), 18.5 if t.dtype == torch.float32 else 37.0
    own = t.diagonal(dim1=1, dim2=2).clone() if tile.diagonal else None
    if own is not None:
        t.diagonal(dim1=1, dim2=2).copy_(t[:, 0, -1:].clone())
    low, high = map(float, t.aminmax())
    values, slopes, term = (
        torch.zeros_like(t),
        torch.zeros_like(t) if differentiate else None,
        torch.empty_like(t),
    )
    flush, squarable = flush_exponent(t.dtype), 0.0
    for rate in rates:
        if (rate - rates[0]) * low > lost + math.log(rate / rates[0]):
            break  # This width and all narrower ones are lost beside the widest.
        if rate == 4 * squarable and rate * high < flush:
            term.mul_(term).mul_(term)
            squarable = 0.0
        else:
            torch.mul(t, -rate / math.log(2), out=term)
            (term if rate * high < flush else torch.threshold_(term, -flush / math.log(2), -math.inf)).exp2_()
            squarable = rate
        values += term
        if slopes is not None:
            slopes.sub_(term, alpha=rate)
    if own is not None:
        t.diagonal(dim1=1, dim2=2).copy_(own)
        values.diagonal(dim1=1, dim2=2).copy_(own + len(rates))  # keeps the NaN that marks a non-finite row
    return values, slopes


def _repaired(t: Tensor, tile: Tile) -> Tensor:
    left, right, share = tile.left, tile.right, tolerances.NEAR[t.dtype]
    assert left.norms is not None and right.norms is not None
    floor = harmless_exponent(tile.profile, t.dtype) / tile.rates.amax(1, keepdim=True).to(t.dtype)
    if tile.diagonal:
        t.diagonal(dim1=1, dim2=2).fill_(math.inf)
    # The rows of a near pair have about the same norm, so most rows are cleared by their nearest neighbour.
    nearest = t.amin(2)
    problem, row = (nearest.maximum(floor) >= 4 * share * left.norms).logical_not_().nonzero().unbind(1)
    if len(row):
        limits = right.norms[problem].add_(left.norms[problem, row, None]).mul_(share)
        pairs = (t[problem, row].maximum(floor[problem]) >= limits).logical_not_().nonzero()
        if len(pairs) > MOST_GATHERED * t.numel():
            return _direct_distances(left.rows, right.rows)
        for chunk in pairs.split(math.ceil(GATHER_ELEMENTS / left.rows.shape[2])):
            which, i, j = problem[chunk[:, 0]], row[chunk[:, 0]], chunk[:, 1]
            t[which, i, j] = left.rows[which, i].sub_(right.rows[which, j]).square_().sum(1)
    if tile.diagonal:
        t.diagonal(dim1=1, dim2=2).copy_((left.rows * 0).sum(2))
    return t if nearest.min() >= 0 else t.clamp_(min=0)
