"""Whether samples copy a training set."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._engine.recorder import tracked
from .fidelity import Neighbours, nearest

COPY_SHARE = 0.01  # of new rows, which lie as near to the training set as a copy is taken to
LEAST_EXCESS = 0.02  # over that share, before a model is said to copy
COMPARED_AT_ONCE = 1 << 19


class Copies(NamedTuple):
    copies: float
    copying: bool
    distance_ratio: float | None
    nearest: Neighbours


class CopyCheck:
    """Held-out rows show how near new data come to the training set."""

    def __init__(self, train: Tensor, held_out: Tensor, row_shape: tuple[int, ...] = ()) -> None:
        self.train, self.held_out_rows, self.row_shape = train, len(held_out), row_shape
        distances = self._nearest(held_out).distances[:, 0].sort().values
        self.limit, self.typical = distances[int(COPY_SHARE * len(distances))], distances.median().item()
        # Where new rows often equal training rows, nothing can be nearer, and equal rows are what is counted.
        self.expected = max(COPY_SHARE, (distances == 0).double().mean().item())

    def _nearest(self, rows: Tensor) -> Neighbours:
        """For pictures, the nearer of the training set and its mirror image."""
        found = nearest(rows, self.train)
        if len(self.row_shape) != 3:
            return found
        across = 2 if self.row_shape[2] in (1, 3, 4) else 3
        mirrored = nearest(rows.unflatten(1, self.row_shape).flip(across), self.train)
        nearer = mirrored.distances < found.distances
        return Neighbours(
            mirrored.distances.minimum(found.distances), mirrored.indices.where(nearer, found.indices)
        )

    def __call__(self, samples: Tensor) -> Copies:
        neighbours = self._nearest(samples)
        distances = neighbours.distances[:, 0]
        share = ((distances < self.limit) | (distances == 0)).double().mean().item()
        variance = self.expected * (1 - self.expected) * (1 / len(samples) + 1 / self.held_out_rows)
        return Copies(
            copies=share,
            copying=share > self.expected + max(4 * math.sqrt(variance), LEAST_EXCESS),
            distance_ratio=distances.median().item() / self.typical if self.typical else None,
            nearest=neighbours,
        )


class CellCopyCheck(CopyCheck):
    """For a table's `cells`. A column adds at most 1 to a distance, so a fresh one hides no copy; and it adds
    the root of its gap, so that equal cells count for much more than near ones."""

    def _nearest(self, rows: Tensor) -> Neighbours:
        columns, found = self.train.T.contiguous(), []
        for part in tracked(rows.split(max(1, COMPARED_AT_ONCE // len(self.train)))):
            distances, gaps = part.new_zeros(2, len(part), len(self.train))
            for cells, originals in zip(part.T, columns, strict=True):
                distances += torch.sub(cells[:, None], originals, out=gaps).abs_().clamp_(max=1).sqrt_()
            found.append(distances.min(1, keepdim=True))
        return Neighbours(*map(torch.cat, zip(*found, strict=True)))
