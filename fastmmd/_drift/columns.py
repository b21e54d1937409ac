"""Which columns of a table changed. A column's parts, such as its ranks and its blanks, are tested alike."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .._engine.ops import multiply
from .._engine.task import Options
from .._tables.columns import BLANK, PRESENT, Column
from .._tables.table import LEAST_CATEGORY_ROWS, Table, mid_ranks, row_vectors, unit_variance
from .permutations import TIE
from .splits import Splits

POLYNOMIALS, COMMON_CATEGORIES, MOST_SPIKES = 6, 64, 3
HANDICAP = 0.5  # deviations, for all parts of a column but its main one, so that they cost it little power
COUNTED_ENTRIES = 1 << 23
_ON_CPU = Options("torch", "float32")


class Part(NamedTuple):
    column: int
    handicap: float
    freedom: float  # of the χ² that its statistic is like, which sets a floor under its spread


class Counted(NamedTuple):
    """Rows in some categories, sorted by category. The other rows are one more, unless `pearson`."""

    units: Tensor
    sizes: Tensor
    pearson: bool = False  # For many small categories. The others take the G statistic, whose tail is truer.


class ColumnTests:
    def __init__(self, table: Table, splits: Splits) -> None:
        self.splits, self.columns = splits, len(table.columns)
        sums, self.counted, dense_parts, counted_parts = [], [], [], []
        for index, column in enumerate(table.columns):
            dense = list(_dense_features(column))
            for order_in_column, (features, rows) in enumerate(dense):
                sums.append(self._unit_sums(features, rows))
                dense_parts.append(Part(index, HANDICAP * (order_in_column > 0), math.inf))
            for order_in_column, counted in enumerate(self._categories(column)):
                self.counted.append(counted)
                counted_parts.append(
                    Part(index, HANDICAP * (order_in_column > 0 or bool(dense)), len(counted.sizes))
                )
        self.parts, self.widths = dense_parts + counted_parts, [features.shape[1] for features in sums]
        self.sums = torch.cat(sums, 1) if sums else None

    def _unit_sums(self, features: Tensor, index: Tensor | None) -> Tensor:
        """Of centred features, with a summed variance of 1. Row i has those at `index[i]`, or at i."""
        units = self.splits.unit_of_row
        sums = torch.zeros(len(self.splits.sizes), features.shape[1], dtype=torch.float64, device="cpu")
        square = 0.0
        for start in range(0, len(units), step := COUNTED_ENTRIES // 8 // features.shape[1]):
            rows = (
                features[start : start + step] if index is None else features[index[start : start + step]]
            ).double()
            sums.index_add_(0, units[start : start + step], rows)
            square += float(rows.square().sum())
        mean = sums.sum(0) / len(units)
        variance = square / len(units) - float(mean.square().sum())
        return (
            sums.addr_(self.splits.sizes.double(), mean, alpha=-1) / math.sqrt(max(variance, 1e-9))
        ).float()

    def _counted(self, codes: np.ndarray, chosen: np.ndarray, pearson: bool = False) -> Counted:
        rows = np.isin(codes, chosen).nonzero()[0]
        rows = rows[np.argsort(codes[rows], kind="stable")]
        sizes = np.unique(codes[rows], return_counts=True)[1]
        return Counted(self.splits.unit_of_row[torch.from_numpy(rows)], torch.from_numpy(sizes), pearson)

    def _categories(self, column: Column) -> Iterator[Counted]:
        sizes = np.bincount(column.codes, minlength=len(column.labels))
        order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        common = order[:COMMON_CATEGORIES][sizes[order[:COMMON_CATEGORIES]] >= LEAST_CATEGORY_ROWS]
        # The last category of all is what the others leave.
        tested = common[: len(order) - 1] if len(common) else order[:1][: len(order) - 1]
        if len(tested):
            yield self._counted(column.codes, tested)
        rare = order[len(common) :][sizes[order[len(common) :]] > 1]
        if len(rare) > 1 and column.kind != "text":  # Do their rows keep to one side?
            yield self._counted(column.codes, rare, pearson=True)
        if len(order) > 2:  # Among many categories, these would be lost.
            for code in (column.labels.index(label) for label in (BLANK, PRESENT) if label in column.labels):
                if sizes[code]:
                    yield self._counted(column.codes, np.array([code]))
        if column.numbers is not None:
            for marked in _odd_values(column.numbers):
                yield self._counted(marked, np.array([True]))

    def statistics(self, members: Tensor) -> Tensor:
        """(parts, splits), for a (units, splits) table of which units count as `a`."""
        total = len(self.splits.unit_of_row)
        n, scales = self.splits.scales(members)
        weights = members.float()
        each_part = []
        if self.sums is not None:
            squares = multiply(self.sums.T[None], weights[None], _ON_CPU)[0].double().square_()
            owners = torch.repeat_interleave(torch.tensor(self.widths, device="cpu"))
            each_part.append(
                squares.new_zeros(len(self.widths), len(n)).index_add_(0, owners, squares)
                * total
                / (n * (total - n))
            )
        each_part += [_of_counts(counted, weights, n, total)[None] for counted in self.counted]
        return torch.cat(each_part) * scales if each_part else n.new_zeros(0, len(n))

    def deviates(self, statistics: Tensor) -> Tensor:
        """(columns, splits), each about a standard normal number if nothing changed."""
        deviates = statistics.new_full(
            (self.columns, statistics.shape[1]), -10
        )  # A constant column cannot change.
        if not self.parts:
            return deviates
        columns, handicaps, freedoms = torch.tensor(self.parts, dtype=torch.float64, device="cpu").T[
            :, :, None
        ]
        # The cube root of a χ² is nearly normal (Wilson and Hilferty, 1931). The largest is held to the next,
        # so that a real change does not stretch its own yardstick.
        roots = statistics.clamp(min=0) ** (1 / 3)
        typical = roots.minimum(roots.topk(2).values[:, 1:])
        least_spread = (freedoms ** (-1 / 6) * math.sqrt(2 / 9)).clamp(min=1e-3)
        scores = (roots - typical.mean(1, keepdim=True)) / typical.std(1, keepdim=True).maximum(
            least_spread
        ) - handicaps
        return deviates.scatter_reduce_(0, columns.long().expand_as(scores), scores, "amax")


def _of_counts(counted: Counted, weights: Tensor, n: Tensor, total: int) -> Tensor:
    ends, share = counted.sizes.cumsum(0), n / total
    statistic, rest_a = torch.zeros_like(n), n.clone()
    for first in range(0, len(ends), step := max(1, COUNTED_ENTRIES // 4 // len(n))):
        sizes, last = counted.sizes[first : first + step], ends[first : first + step]
        start = int(last[0] - sizes[0])
        in_a = embedding_bag(counted.units[start : int(last[-1])], weights, last - sizes - start, mode="sum")
        if counted.pearson:
            expected = sizes[:, None] * share.float()
            statistic += (in_a.sub_(expected).square_() / sizes[:, None]).sum(0) / (share * (1 - share))
        else:
            statistic += _likelihood_ratio(in_a.double(), sizes[:, None], share).sum(0)
            rest_a -= in_a.sum(0, dtype=torch.float64)
    return statistic if counted.pearson else statistic + _likelihood_ratio(rest_a, total - ends[-1], share)


def _likelihood_ratio(in_a: Tensor, sizes: Tensor, share: Tensor) -> Tensor:
    in_b = sizes - in_a
    return 2 * (torch.xlogy(in_a, in_a / (sizes * share)) + torch.xlogy(in_b, in_b / (sizes * (1 - share))))


def _dense_features(column: Column) -> Iterator[tuple[Tensor, Tensor | None]]:
    """For numbers, features whose mean's squared length is the Anderson–Darling statistic."""
    if column.vectors is not None:
        yield row_vectors(column)
    if column.numbers is not None:
        ranks, missing = mid_ranks(column.numbers)
        orders = torch.arange(1.0, POLYNOMIALS + 1, dtype=torch.float64, device="cpu")
        terms = (
            torch.special.legendre_polynomial_p(2 * ranks[:, None] - 1, orders)
            * ((2 * orders + 1) / (orders * (orders + 1))).sqrt()
        )
        yield unit_variance(torch.where(missing[:, None], 0, terms - terms[~missing].mean(0))), None


def _odd_values(numbers: np.ndarray) -> Iterator[np.ndarray]:
    """Rows that ranks make little of: those far beyond the others, and values that repeat where few do."""
    present = np.sort(numbers[~np.isnan(numbers)])
    low, high = present[len(present) // 20], present[-1 - len(present) // 20]
    with np.errstate(invalid="ignore"):
        reach = 10 * (high - low)
        outliers = [numbers < low - reach, numbers > high + reach]
    yield from (marked for marked in outliers if marked.sum() >= LEAST_CATEGORY_ROWS)
    starts = np.concatenate([[0], (present[1:] != present[:-1]).nonzero()[0] + 1])
    counts = np.diff(starts, append=len(present))
    spikes = (counts >= LEAST_CATEGORY_ROWS * np.median(counts)).nonzero()[0]
    for spike in spikes[np.argsort(-counts[spikes], kind="stable")[:MOST_SPIKES]]:
        yield numbers == present[starts[spike]]


def step_down(deviates: Tensor) -> list[float]:
    """Each column's p-value, corrected for their number as by Westfall and Young (1993)."""
    order = deviates[:, 0].argsort(descending=True, stable=True)
    largest_of_the_rest = deviates[order].flip(0).cummax(0).values.flip(0)
    shares = (largest_of_the_rest >= deviates[order, :1] - TIE).double().mean(1).cummax(0).values
    return shares[order.argsort()].tolist()
