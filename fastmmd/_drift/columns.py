"""Which columns of a table changed. All views of all columns are tested on the same splits."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .._engine.ops import multiply
from .._engine.task import Options, spans
from .._tables.columns import Column
from .._tables.table import Table
from .._tables.vectors import Vectors
from .._tables.views import View, views_of
from .permutations import TIE
from .splits import Splits

# In deviations, for all views of a column but its first, so that they cost it little power.
HANDICAP, HANDICAP_BESIDE_ORDER = 0.5, 1.0
COUNTED_ENTRIES, SUMMED_ENTRIES, LEAST_WIDTH = 1 << 17, 1 << 23, 128
_ON_CPU = Options("torch", "float32")


class Tested(NamedTuple):
    column: int
    view: View
    handicap: float
    freedom: float  # of the χ² that its statistic is like, which sets a floor under its spread


class Counted(NamedTuple):
    """How many rows each unit has of each label, sorted by label."""

    units: np.ndarray
    rows: np.ndarray
    lengths: np.ndarray  # how many units have each label
    sizes: np.ndarray  # how many rows have it


class ColumnTests:
    def __init__(self, table: Table, splits: Splits) -> None:
        self.splits, self.columns = splits, len(table.columns)
        every = [each for tests in table.map(self._tests_of, range(self.columns)) for each in tests]
        every.sort(key=lambda pair: isinstance(pair[1], Counted) + pair[0].view.sparse)
        self.tested = [tested for tested, _ in every]
        counted: dict[bool, list[Counted]] = {}
        for tested, each in every:
            if isinstance(each, Counted):
                counted.setdefault(tested.view.sparse, []).append(each)
        self.shares = [_Shares(views, sparse) for sparse, views in counted.items()]
        sums = [each for _, each in every if isinstance(each, np.ndarray)]
        self.owners = torch.from_numpy(np.repeat(np.arange(len(sums)), [each.shape[1] for each in sums]))
        self.sums = torch.from_numpy(np.concatenate(sums, 1, dtype=np.float32)) if sums else None
        sizes = splits.sizes.clamp(min=1).numpy()  # A set may have no rows left over from its blocks.
        self.between_units = torch.from_numpy(
            np.array([(np.square(each).sum(1) / sizes).sum() for each in sums])
        )

    def _tests_of(self, column: Column, index: int) -> list[tuple[Tested, np.ndarray | Counted]]:
        tests = []
        for place, view in enumerate(views := views_of(column)):
            # The order of numbers already sees most changes in their shares and repeats.
            echoes = views[0].name == "order" and view.name in ("values", "repeats")
            handicap = HANDICAP_BESIDE_ORDER if echoes else HANDICAP * (place > 0)
            sums = self._unit_sums(column, view) if view.labels is None else self._counted(column, view)
            freedom = len(sums.sizes) if isinstance(sums, Counted) else math.inf
            tests.append((Tested(index, view._replace(vectors=None), handicap, freedom), sums))
        return tests

    def _unit_sums(self, column: Column, view: View) -> np.ndarray:
        """Of its vectors, centred, and with a summed variance of 1."""
        assert view.vectors is not None
        units, sizes = self.splits.unit_of_row.numpy(), self.splits.sizes.numpy()
        if isinstance(view.vectors, Vectors):
            width = max(LEAST_WIDTH, 1 << (SUMMED_ENTRIES // len(sizes)).bit_length() - 1)
            sums, squares = view.vectors.summed(column.codes, units, width)
        else:
            sums = np.stack([np.bincount(units, each.take(column.codes)) for each in view.vectors], 1)
            squares = (np.square(view.vectors).sum(0) * column.sizes).sum()
        mean = (sums.sum(0, dtype=float) / len(units)).astype(sums.dtype)
        sums -= sizes.astype(sums.dtype)[:, None] * mean
        sums /= math.sqrt(max(squares / len(units) - np.square(mean).sum(), 1e-6))
        return sums

    def _counted(self, column: Column, view: View) -> Counted:
        assert view.labels is not None
        labels = view.labels if view.name == "repeats" else view.labels.take(column.codes)
        count, rows = len(self.splits.sizes), np.flatnonzero(labels >= 0)
        labels = labels[rows].astype(np.int64)
        keys = labels * count + self.splits.unit_of_row.numpy()[rows]
        keys, each = np.unique(keys.astype(np.min_scalar_type(keys.max() | 1 << 16)), return_counts=True)
        keys = keys.astype(np.int64)  # They sort several times as fast in 32 bits.
        return Counted(keys % count, each.astype(np.float32), np.bincount(keys // count), np.bincount(labels))

    def statistics(self, members: Tensor) -> Tensor:
        """(views, splits), for a (units, splits) table of which units count as `a`."""
        total = len(self.splits.unit_of_row)
        n, scales = self.splits.scales(members)
        weights = members.float()
        each_view = []
        if self.sums is not None:
            squares = multiply(self.sums.T[None], weights[None], _ON_CPU)[0].square_()
            between = squares.new_zeros(len(self.between_units), len(n)).index_add_(0, self.owners, squares)
            between = between.double() * (total / (n * (total - n)))
            if self.splits.grouped:
                # Among few units a large change fills its own null. As a likelihood ratio it stands out.
                most = self.between_units[:, None].clamp(min=1e-9)
                between = -most * (1 - between / most).clamp(min=1e-6).log()
            each_view.append(between)
        each_view += [shares.statistics(weights, n, total) for shares in self.shares]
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


class _Shares:
    """Many views of labels at once, by the G statistic, whose tail is true; or, if `sparse`, by Pearson's."""

    def __init__(self, counted: list[Counted], sparse: bool) -> None:
        self.sparse, labels = sparse, [len(each.sizes) for each in counted]
        self.units, self.rows, lengths, self.sizes = (
            torch.from_numpy(np.concatenate(parts)) for parts in zip(*counted, strict=True)
        )
        self.starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        self.owners = torch.from_numpy(np.repeat(np.arange(len(counted)), labels))
        self.covered = self.sizes.new_zeros(len(counted)).index_add_(0, self.owners, self.sizes)

    def statistics(self, weights: Tensor, n: Tensor, total: int) -> Tensor:
        share, (statistics, covered_in_a) = n / total, n.new_zeros(2, len(self.covered), len(n))
        for span in spans(len(self.sizes), max(1, COUNTED_ENTRIES // len(n))):
            sizes, starts = self.sizes[span, None], self.starts[span.start : span.stop + 1]
            units, rows = (part[starts[0] : starts[-1]] for part in (self.units, self.rows))
            in_a = embedding_bag(units, weights, starts[:-1] - starts[0], mode="sum", per_sample_weights=rows)
            if self.sparse:
                terms = in_a.sub_(sizes * share.float()).square_().div_(sizes).double()
            else:
                covered_in_a.index_add_(0, self.owners[span], in_a := in_a.double())
                terms = _likelihood_ratio(in_a, sizes, share)
            statistics.index_add_(0, self.owners[span], terms)
        if self.sparse:
            return statistics / (share * (1 - share))
        of_the_rest = _likelihood_ratio(n - covered_in_a, total - self.covered[:, None], share)
        return statistics + of_the_rest.nan_to_num(0)


def _likelihood_ratio(in_a: Tensor, sizes: Tensor, share: Tensor) -> Tensor:
    in_b = sizes - in_a
    return 2 * (torch.xlogy(in_a, in_a / (sizes * share)) + torch.xlogy(in_b, in_b / (sizes * (1 - share))))


def step_down(deviates: Tensor) -> list[float]:
    """Each column's p-value, corrected for their number as by Westfall and Young (1993)."""
    order = deviates[:, 0].argsort(descending=True, stable=True)
    largest_of_the_rest = deviates[order].flip(0).cummax(0).values.flip(0)
    shares = (largest_of_the_rest >= deviates[order, :1] - TIE).double().mean(1).cummax(0).values
    return shares[order.argsort()].tolist()
