"""Float32 kernel values of a tile, spending as few exponentials as the bandwidths allow."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..interface import LOG2_E
from .distances import Tile

FLUSH_EXPONENT = 100.0  # values under 2^-100 become 0: subnormal numbers are slow on many processors
NEGLIGIBLE = math.log(1e-8)
MOST_SQUARINGS = 4  # each one doubles the rounding error


def is_negligible(gamma: float, widest: float, nearest: float) -> bool:
    """Whether k and its slope are lost beside the widest kernel's, at squared distances from `nearest` up."""
    return math.log(gamma / widest) - (gamma - widest) * nearest < NEGLIGIBLE


def kernel_values(tile: Tile, gammas: Sequence[float], summed: bool) -> Iterator[tuple[int, Tensor]]:
    """Yield (index, exp(−γ d²)) from the widest bandwidth to the narrowest, always in the same buffer.

    Bandwidths that vanish on the tile are left out; if `summed`, so are those lost beside the widest.
    """
    values = torch.empty_like(tile.distances)
    order = sorted(range(len(gammas)), key=gammas.__getitem__)
    widest, previous, squarings = gammas[order[0]], None, 0
    for index in order:
        gamma = gammas[index]
        if gamma * LOG2_E * tile.low > FLUSH_EXPONENT:
            return
        if summed and is_negligible(gamma, widest, tile.low):
            return
        underflows = gamma * LOG2_E * tile.high > FLUSH_EXPONENT
        steps = math.log2(gamma / previous) if previous else math.inf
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


def accumulate(total: Tensor | None, values: Tensor, factor: float = 1.0) -> Tensor:
    return values * factor if total is None else total.add_(values, alpha=factor)
