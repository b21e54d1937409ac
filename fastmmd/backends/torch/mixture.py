"""Float32 kernel values of a tile, spending as few exponentials as the bandwidths allow."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..interface import LOG2_E
from . import native
from .distances import Tile

FLUSH_EXPONENT = 100.0  # values under 2^-100 become 0: subnormal numbers are slow on many processors
LEAST_SPREAD = 1e-3  # of γ d² on a tile. Values that vary less round alike, which squaring would magnify.
NEGLIGIBLE = math.log(1e-8)
MOST_SQUARINGS = 4  # each one doubles the rounding error


def is_negligible(gamma: float, widest: float, nearest: float) -> bool:
    """Whether k and its slope are lost beside the widest kernel's, at squared distances from `nearest` up."""
    return math.log(gamma / widest) - (gamma - widest) * nearest < NEGLIGIBLE


def _visible(tile: Tile, gammas: Sequence[float], summed: bool) -> list[int]:
    """The bandwidths, widest first, but for those that vanish or, if `summed`, are lost beside the widest."""
    return [
        index
        for index in sorted(range(len(gammas)), key=gammas.__getitem__)
        if gammas[index] * LOG2_E * tile.low <= FLUSH_EXPONENT
        and not (summed and is_negligible(gammas[index], min(gammas), tile.low))
    ]


def fused_sum(
    tile: Tile, weights: Tensor | None, gammas: Sequence[float], factors: Sequence[float] | None, summed: bool
) -> float:
    """`native.weigh_tile` for the bandwidths that show on the tile."""
    kept = _visible(tile, gammas, summed)
    factors = None if factors is None else [factors[index] for index in kept]
    return native.weigh_tile(tile.distances, weights, [gammas[index] for index in kept], factors)


def kernel_values(tile: Tile, gammas: Sequence[float], summed: bool) -> Iterator[tuple[int, Tensor]]:
    """Yield (index, exp(−γ d²)) for the bandwidths that show on the tile, always in the same buffer."""
    values = torch.empty_like(tile.distances)
    previous, squarings = 0.0, 0
    for index in _visible(tile, gammas, summed):
        gamma = gammas[index]
        underflows = gamma * LOG2_E * tile.high > FLUSH_EXPONENT
        steps = math.log2(gamma / previous) if previous * tile.high > LEAST_SPREAD else math.inf
        # Halving σ raises k to the fourth power, and two products cost less than an exponential.
        if not underflows and squarings + steps < MOST_SQUARINGS + 0.5 and abs(steps - round(steps)) < 1e-9:
            for _ in range(round(steps)):
                values.mul_(values)
            squarings += round(steps)
        else:
            torch.mul(tile.distances, -gamma * LOG2_E, out=values)
            if underflows:
                torch.threshold_(values, -FLUSH_EXPONENT, -math.inf)
            values.exp2_()
            squarings = 0
        previous = gamma
        yield index, values


def mixture_values(tile: Tile, gammas: Sequence[float]) -> Tensor:
    """The kernel's values. They may take the place of the tile's distances."""
    if native.library is not None:
        fused_sum(tile, None, gammas, [1.0] * len(gammas), summed=True)
        return tile.distances
    total = None
    for _, values in kernel_values(tile, gammas, summed=True):
        total = accumulate(total, values)
    return torch.zeros_like(tile.distances) if total is None else total


def accumulate(total: Tensor | None, values: Tensor, factor: float = 1.0) -> Tensor:
    return values * factor if total is None else total.add_(values, alpha=factor)
