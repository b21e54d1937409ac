"""What the permutation tests return."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor


class _NameAndPValue(NamedTuple):
    name: str
    pvalue: float


class Column(_NameAndPValue):
    """One column of a table, in the result of `mmd_test`. It unpacks as (name, pvalue).

    Attributes:
        name: As the first frame spells it.
        pvalue: Corrected for the number of columns.
        size: From 0 to 1: for numbers the largest gap between the sets' cumulative shares, and for categories
            the share of rows that would have to change category.
        change: Which way it moved, in the data's own units, such as "median 142 → 151".
    """

    size: float = 0.0
    change: str = ""

    def _with(self, size: float, change: str) -> "Column":
        self.size, self.change = size, change
        return self

    def _asdict(self) -> dict[str, Any]:
        return {"name": self.name, "pvalue": self.pvalue, "size": self.size, "change": self.change}

    def __repr__(self) -> str:
        return f"Column({', '.join(f'{name}={value!r}' for name, value in self._asdict().items())})"


@dataclass(frozen=True)
class MMDTestResult:
    """The outcome of `mmd_test`, `hsic_test` or `cmmd_test`.

    Attributes:
        statistic: What `statistic_name` says, for the data as they are.
        pvalue: Never below 1 / (permutations + 1). Where a test tries several bandwidths or columns, it
            standardises each and tests the largest, so this is not just the rank of `statistic`.
        sigmas: The bandwidths of the kernel on the samples; empty for a kernel that has none.
        columns: For tables, each column's `name`, `pvalue`, `size` and `change`, the most changed first.
        size: From `mmd_test`, how large the difference is, from 0 to 1; else None.
        statistic_name: Such as "unbiased MMD²".
        null_distribution: A float64 tensor with `statistic` for each permutation.
        notes: What was not compared in full, or what looks amiss, in sentences.

    Example:
        >>> result = fastmmd.mmd_test(torch.randn(50, 2), torch.randn(50, 2) + 3, permutations=99)
        >>> result.pvalue, result.statistic_name, len(result.null_distribution)
        (0.01, 'unbiased MMD²', 99)
    """

    statistic: float
    pvalue: float
    sigmas: tuple[float, ...]
    columns: tuple[Column, ...] = ()
    size: float | None = None
    statistic_name: str = "unbiased MMD²"
    null_distribution: Tensor | None = field(default=None, compare=False, repr=False)
    notes: tuple[str, ...] = ()
