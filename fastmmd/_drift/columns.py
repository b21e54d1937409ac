"""Which columns of a table changed. All views of all columns are tested on the same splits."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .._engine.ops import multiply
from .._engine.task import Options
from .._tables.columns import Column
from .._tables.table import Table
from .._tables.views import View, views_of
from .permutations import TIE
from .splits import Splits

# In deviations, for all views of a column but its first, so that they cost it little power.
HANDICAP, HANDICAP_BESIDE_ORDER = 0.5, 1.0
COUNTED_ENTRIES, SUMMED_ENTRIES, LEAST_WIDTH = 1 << 21, 1 << 23, 128
_ON_CPU = Options("torch", "float32")


class Tested(NamedTuple):
    column: int
    view: View
    handicap: float
    freedom: float  # of the χ² that its statistic is like, which sets a floor under its spread


class Counted(NamedTuple):
    """How many rows each unit has of each label, sorted by label."""

    units: Tensor
    rows: Tensor
    starts: Tensor  # of each label's units, and their end
    sizes: Tensor
    pearson: bool  # For many rare labels. The others take the G statistic, whose tail is truer.


class ColumnTests:
    def __init__(self, table: Table, splits: Splits) -> None:
        self.splits, self.columns = splits, len(table.columns)
        every = [each for numbered in enumerate(table.columns) for each in self._tests_of(*numbered)]
        every.sort(key=lambda pair: isinstance(pair[1], Counted))
        self.tested = [tested for tested, _ in every]
        self.counted = [each for _, each in every if isinstance(each, Counted)]
        sums = [each for _, each in every if isinstance(each, Tensor)]
        self.widths = [each.shape[1] for each in sums]
        self.sums = torch.cat(sums, 1) if sums else None
        self.between_units = torch.tensor(
            [float((each.square().sum(1) / splits.sizes).sum()) for each in sums], device="cpu"
        )

    def _tests_of(self, index: int, column: Column) -> Iterator[tuple[Tested, Tensor | Counted]]:
        for place, view in enumerate(views := views_of(column)):
            # The order of numbers already sees most changes in their shares and repeats.
            echoes = views[0].name == "order" and view.name in ("values", "repeats")
            handicap = HANDICAP_BESIDE_ORDER if echoes else HANDICAP * (place > 0)
            sums = (
                self._unit_sums(column, view)
                if view.labels is None
                else self._counted(view.labels, view.sparse)
            )
            freedom = len(sums.sizes) if isinstance(sums, Counted) else math.inf
            yield Tested(index, view._replace(vectors=None), handicap, freedom), sums

    def _unit_sums(self, column: Column, view: View) -> Tensor:
        """Of its vectors, centred, and with a summed variance of 1."""
        assert view.vectors is not None
        units, sizes = self.splits.unit_of_row.numpy(), self.splits.sizes
        width = max(LEAST_WIDTH, 1 << (SUMMED_ENTRIES // len(sizes)).bit_length() - 1)
        found, squares = view.vectors.summed(column.codes, units, width)
        sums = torch.from_numpy(found)
        mean = sums.sum(0) / len(units)
        variance = squares / len(units) - float(mean.square().sum())
        return sums.addr_(sizes.float(), mean, alpha=-1).div_(math.sqrt(max(variance, 1e-6)))

    def _counted(self, labels: np.ndarray, pearson: bool) -> Counted:
        count, rows = len(self.splits.sizes), labels >= 0
        keys = labels[rows].astype(np.int64) * count + self.splits.unit_of_row.numpy()[rows]
        keys, each = np.unique(keys.astype(np.min_scalar_type(keys.max() | 1 << 16)), return_counts=True)
        keys = keys.astype(np.int64)
        starts = np.append(0, np.bincount(keys // count).cumsum())
        parts = keys % count, each.astype(np.float32), starts, np.bincount(labels[rows])
        return Counted(*map(torch.from_numpy, parts), pearson)  # type: ignore[call-arg, arg-type]

    def statistics(self, members: Tensor) -> Tensor:
        """(views, splits), for a (units, splits) table of which units count as `a`."""
        total = len(self.splits.unit_of_row)
        n, scales = self.splits.scales(members)
        weights = members.float()
        each_view = []
        if self.sums is not None:
            squares = multiply(self.sums.T[None], weights[None], _ON_CPU)[0].square_()
            between = (
                torch.stack([part.sum(0) for part in squares.split(self.widths)]).double()
                * total
                / (n * (total - n))
            )
            if self.splits.grouped:
                # Among few units a large change fills its own null. As a likelihood ratio it stands out.
                most = self.between_units[:, None].clamp(min=1e-9)
                between = -most * (1 - between / most).clamp(min=1e-6).log()
            each_view.append(between)
        each_view += [_of_counts(counted, weights, n, total)[None] for counted in self.counted]
        return torch.cat(each_view) * scales if each_view else n.new_zeros(0, len(n))

    def deviates(self, statistics: Tensor) -> tuple[Tensor, list[list[tuple[float, View]]]]:
        """(columns, splits), each about a standard normal number if nothing changed; and each column's views,
        with their deviates in the real split."""
        deviates = statistics.new_full((self.columns, statistics.shape[1]), -10)  # A constant cannot change.
        fired: list[list[tuple[float, View]]] = [[] for _ in range(self.columns)]
        if not self.tested:
            return deviates, fired
        settings = [(each.column, each.handicap, each.freedom) for each in self.tested]
        columns, handicaps, freedoms = statistics.new_tensor(settings).T[:, :, None]
        # The cube root of a χ² is nearly normal (Wilson and Hilferty, 1931). The largest is held to the next,
        # so that a real change does not stretch its own yardstick.
        roots = statistics.clamp(min=0) ** (1 / 3)
        typical = roots.minimum(roots.topk(2).values[:, 1:])
        spreads = typical.std(1, keepdim=True).maximum(
            (freedoms ** (-1 / 6) * math.sqrt(2 / 9)).clamp(min=1e-3)
        )
        scores = (roots - typical.mean(1, keepdim=True)) / spreads - handicaps
        for each, score in zip(self.tested, scores[:, 0].tolist(), strict=True):
            fired[each.column].append((score, each.view))
        return deviates.scatter_reduce_(0, columns.long().expand_as(scores), scores, "amax"), fired


def _of_counts(counted: Counted, weights: Tensor, n: Tensor, total: int) -> Tensor:
    share, statistic, rest_a = n / total, torch.zeros_like(n), n.clone()
    for first in range(0, len(counted.sizes), step := max(1, COUNTED_ENTRIES // len(n))):
        sizes, starts = counted.sizes[first : first + step], counted.starts[first : first + step + 1]
        units, rows = (part[starts[0] : starts[-1]] for part in (counted.units, counted.rows))
        in_a = embedding_bag(units, weights, starts[:-1] - starts[0], mode="sum", per_sample_weights=rows)
        if counted.pearson:
            expected = sizes[:, None] * share.float()
            statistic += (in_a.sub_(expected).square_() / sizes[:, None]).sum(0) / (share * (1 - share))
        else:
            statistic += _likelihood_ratio(in_a.double(), sizes[:, None], share).sum(0)
            rest_a -= in_a.sum(0, dtype=torch.float64)
    return (
        statistic
        if counted.pearson
        else statistic + _likelihood_ratio(rest_a, total - counted.sizes.sum(), share).nan_to_num(0)
    )


def _likelihood_ratio(in_a: Tensor, sizes: Tensor, share: Tensor) -> Tensor:
    in_b = sizes - in_a
    return 2 * (torch.xlogy(in_a, in_a / (sizes * share)) + torch.xlogy(in_b, in_b / (sizes * (1 - share))))


def step_down(deviates: Tensor) -> list[float]:
    """Each column's p-value, corrected for their number as by Westfall and Young (1993)."""
    order = deviates[:, 0].argsort(descending=True, stable=True)
    largest_of_the_rest = deviates[order].flip(0).cummax(0).values.flip(0)
    shares = (largest_of_the_rest >= deviates[order, :1] - TIE).double().mean(1).cummax(0).values
    return shares[order.argsort()].tolist()
