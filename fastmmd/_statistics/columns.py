"""Which columns of a table changed."""

import torch
from torch import Tensor

from .._frames import Table
from .permutations import TIE


class ColumnTests:
    """A statistic for each column, on one scale, so that the largest can be tested."""

    def __init__(self, table: Table, scores: Tensor) -> None:
        """`scores` is (blocks, rows, features). All blocks are split alike, so they add up."""
        self.widths, self.blocks = table.score_widths(), len(scores)
        self.sums = scores.sum(0, dtype=torch.float64)
        self.sums -= self.sums.mean(0)
        moments = []
        for part in scores.flatten(0, 1).split(self.widths, 1):
            spectrum = torch.linalg.eigvalsh((wide := part.double()).T @ wide / len(part)).clamp(min=1e-12)
            moments.append(torch.stack([spectrum.pow(power).sum() for power in (1, 2, 3)]))
        self.moments = torch.stack(moments, 1).unsqueeze(2)

    def deviates(self, members: Tensor) -> Tensor:
        """(columns, splits), each about a standard normal number if nothing changed."""
        total, n = len(members), int(members[:, 0].sum())
        squares = (self.sums.T @ members.to(self.sums)).square() * total / (n * (total - n) * self.blocks)
        statistics = torch.stack([part.sum(0) for part in squares.split(self.widths)])
        # A χ² with the same three moments, whose cube root is nearly normal (Wilson and Hilferty, 1931).
        first, second, third = self.moments
        freedom = second**3 / third**2
        ratios = ((statistics - first) * second / third / freedom + 1).clamp(min=0)
        deviates = (ratios ** (1 / 3) - 1 + 2 / (9 * freedom)) / (2 / (9 * freedom)).sqrt()
        return torch.where(first > 1e-6, deviates, -10)  # A constant column cannot change.


def step_down(deviates: Tensor) -> list[tuple[int, float]]:
    """Each column and its p-value, most changed first, corrected as by Westfall and Young (1993)."""
    order = deviates[:, 0].argsort(descending=True, stable=True)
    largest_of_the_rest = deviates[order].flip(0).cummax(0).values.flip(0)
    shares = (largest_of_the_rest >= deviates[order, :1] - TIE).double().mean(1).cummax(0).values
    return list(zip(order.tolist(), shares.tolist(), strict=True))
