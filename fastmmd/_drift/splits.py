"""Which rows move together when a two-sample test is permuted, and the random splits themselves."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._checks import check_count
from .._inputs import shuffled
from .permutations import block_sizes

LIKE_SIZES = 3  # A group changes places only with groups that are within this factor of its size.
MOST_GROUPS, LEAST_BUNDLES = 4000, 200


class Splits:
    """Units are the rows that move together. `a` has the rows before `n`.

    The kernel meets only the `kernel_rows`, a (blocks, places) table in which each place is one unit's.
    """

    def __init__(
        self,
        n: int,
        unit_of_row: Tensor,
        kernel_rows: Tensor,
        strata: list[Tensor],
        pairs: Tensor | None = None,
        independent_share: float = 1.0,
    ) -> None:
        self.n, self.unit_of_row, self.kernel_rows = n, unit_of_row, kernel_rows
        self.sizes = torch.bincount(unit_of_row)
        self.in_a = torch.zeros(len(self.sizes), dtype=torch.bool, device="cpu").index_fill_(
            0, unit_of_row[:n], True
        )
        self.strata = strata  # within each, units are dealt anew
        self.pairs = pairs  # (2, count): units that swap sets together, or not at all
        self.independent_share = independent_share  # of all rows, which they are worth at the least

    @property
    def grouped(self) -> bool:
        return self.pairs is not None

    def least_pvalue(self) -> float:
        """One over the number of distinct splits. A split ties with its mirror image, if that is one."""
        choices = [(len(units), int(self.in_a[units].sum())) for units in self.strata]
        swaps = 0 if self.pairs is None else self.pairs.shape[1]
        count = swaps * math.log(2) + sum(
            math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1) for n, k in choices
        )
        return min(1.0, round((1 + all(n == 2 * k for n, k in choices)) * math.exp(-count), 12))

    def draw(self, count: int, first: bool, source: torch.Generator | None) -> Tensor:
        """(units, count) booleans: which units count as `a`. If `first`, the real split leads them."""
        members = self.in_a.repeat(count, 1)
        drawn = members[int(first) :]
        for units in self.strata:
            sides = self.in_a[units]
            for row in drawn:
                row[units] = sides[shuffled(len(units), source)]
        if self.pairs is not None:
            swapped = torch.randint(
                2, (len(drawn), self.pairs.shape[1]), generator=source, device="cpu"
            ).bool()
            drawn[:, self.pairs[0]], drawn[:, self.pairs[1]] = ~swapped, swapped
        return members.T.contiguous()

    def scales(self, members: Tensor) -> tuple[Tensor, Tensor]:
        """For each split, the size of `a`, and the factor that evens out a difference of means' variance.

        Rows of a group are taken to be half alike, which is within a small factor of any truth for like
        sizes.
        """
        total = len(self.unit_of_row)
        sizes = self.sizes.double()
        if not self.grouped:
            ones = sizes.new_ones(members.shape[1])
            return self.n * ones, ones
        variances = (sizes.square() + sizes) / 2
        n, own = torch.stack([sizes, variances]) @ members.double()
        m = total - n
        return n, (1 / n + 1 / m) / (own / n**2 + (variances.sum() - own) / m**2)


def of_rows(n: int, m: int, pairs: int | None, source: torch.Generator | None) -> Splits:
    """Past the budget of `pairs`, rows are dealt into equal blocks that are all permuted alike.

    The few rows that fill no block stay in their sets, which leaves the test exact.
    """
    count, each_a, each_b = block_sizes(n, m, pairs)
    rows = [
        first + shuffled(total, source)[: count * each].view(count, each)
        for first, total, each in ((0, n, each_a), (n, m, each_b))
    ]
    places = each_a + each_b
    # Shuffled, neither a large set's median nor any rounding can depend on which set a row is from.
    kernel_rows = torch.cat(rows, 1)[:, shuffled(places, source)]
    units = torch.arange(places, device="cpu")
    unit_of_row = places + (torch.arange(n + m, device="cpu") >= n).long()
    unit_of_row[kernel_rows] = units
    return Splits(n, unit_of_row, kernel_rows, [units])


def of_groups(
    n: int,
    m: int,
    labels: Any,
    pairs: int | None,
    source: torch.Generator | None,
    like_sizes: float = LIKE_SIZES,
) -> Splits:
    """A group with rows in both sets swaps them. Past the budget of `pairs`, the rows are sampled."""
    group_of_row, in_b = _numbered(labels, n, m), torch.arange(n + m, device="cpu") >= n
    independent_share = (n + m) / float(torch.bincount(2 * group_of_row + in_b).double().square().sum())
    group_of_row = _bundled(group_of_row, n, source)
    keys, unit_of_row = (2 * group_of_row + in_b).unique(return_inverse=True)
    firsts = (keys[:-1] // 2 == keys[1:] // 2).nonzero()[:, 0]
    alone = torch.ones(len(keys), dtype=torch.bool, device="cpu").index_fill_(
        0, torch.cat([firsts, firsts + 1]), False
    )
    sizes = torch.bincount(unit_of_row)
    units = alone.nonzero()[:, 0]
    strata = []
    while len(units):
        similar = sizes[units] <= like_sizes * sizes[units].min()
        strata.append(units[similar])
        units = units[~similar]
    count, each_a, each_b = block_sizes(n, m, pairs)
    grown = min(count, math.isqrt(count))  # One block may be this many times as large as each of `count`.
    sample = torch.cat([shuffled(n, source)[: grown * each_a], n + shuffled(m, source)[: grown * each_b]])
    return Splits(
        n,
        unit_of_row,
        sample[shuffled(len(sample), source)][None],
        strata,
        torch.stack([firsts, firsts + 1]),
        independent_share,
    )


def _bundled(group_of_row: Tensor, n: int, source: torch.Generator | None) -> Tensor:
    """Very many groups move in random bundles, each of as many groups from the same sets."""
    count = int(group_of_row.max()) + 1
    if count <= MOST_GROUPS:
        return group_of_row
    in_a, in_b = (torch.bincount(part, minlength=count) > 0 for part in group_of_row.tensor_split([n]))
    bundles, each = torch.empty(count, dtype=torch.int64, device="cpu"), math.ceil(count / MOST_GROUPS)
    # A set of few groups keeps enough bundles to be told apart.
    each = max(1, min(each, int(in_a.sum()) // LEAST_BUNDLES, int(in_b.sum()) // LEAST_BUNDLES))
    for kind, members in enumerate((in_a & ~in_b, in_b & ~in_a, in_a & in_b)):
        bundles[members] = kind * count + shuffled(int(members.sum()), source) // each
    return bundles[group_of_row]


def runs_of_rows(n: int, m: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    check_count("block", length, least=1)
    return np.arange(n) // length, n + np.arange(m) // length


def _numbered(labels: Any, n: int, m: int) -> Tensor:
    if not isinstance(labels, tuple | list) or len(labels) != 2:
        raise TypeError(
            "groups must be a pair of label arrays, one for each set, or a column's name; got "
            f"{type(labels).__name__}"
        )
    parts = [np.asarray(part.cpu() if isinstance(part, Tensor) else part) for part in labels]
    for name, part, rows in zip("ab", parts, (n, m), strict=True):
        if part.shape != (rows,):
            raise ValueError(f"groups has labels of shape {part.shape} for {name}, which has {rows} rows")
    if all(part.dtype.kind in "iu" for part in parts):
        return torch.from_numpy(np.unique(np.concatenate(parts), return_inverse=True)[1])
    numbers: dict[Any, int] = {}
    # A missing label is unequal to itself, and so a group of its own.
    keys = [
        object() if label is None or (label != label) is not False else label
        for part in parts
        for label in part.tolist()
    ]
    return torch.tensor([numbers.setdefault(key, len(numbers)) for key in keys], device="cpu")
