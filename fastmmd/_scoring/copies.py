"""Whether samples copy a training set."""

import math
from typing import NamedTuple

from torch import Tensor

from .fidelity import Neighbours, nearest

COPY_SHARE = 0.01  # of new rows, which lie as near to the training set as a copy is taken to
LEAST_EXCESS = 0.02  # over that share, before a model is said to copy


class Copies(NamedTuple):
    copies: float
    copying: bool
    distance_ratio: float | None
    nearest: Neighbours


class CopyCheck:
    """Held-out rows show how near new data come to the training set."""

    def __init__(self, train: Tensor, held_out: Tensor) -> None:
        distances = nearest(held_out, train).distances[:, 0].sort().values
        self.train, self.held_out_rows = train, len(held_out)
        self.limit, self.typical = distances[int(COPY_SHARE * len(distances))], distances.median().item()
        # Where new rows often equal training rows, nothing can be nearer, and equal rows are what is counted.
        self.expected = max(COPY_SHARE, (distances == 0).double().mean().item())

    def __call__(self, samples: Tensor) -> Copies:
        neighbours = nearest(samples, self.train)
        distances = neighbours.distances[:, 0]
        share = ((distances < self.limit) | (distances == 0)).double().mean().item()
        variance = self.expected * (1 - self.expected) * (1 / len(samples) + 1 / self.held_out_rows)
        return Copies(
            copies=share,
            copying=share > self.expected + max(4 * math.sqrt(variance), LEAST_EXCESS),
            distance_ratio=distances.median().item() / self.typical if self.typical else None,
            nearest=neighbours,
        )
