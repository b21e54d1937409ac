"""A two-sample test in which all permutations share one pass over the kernel."""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._engine.ops import BoundKernel
from .._engine.resampling import quadratic_forms
from .._engine.task import Options
from .._frames import is_frame
from .._inputs import Seed, check_finite, check_options, random_source, sample_sets
from .._losses.bandwidths import MEDIAN_KERNEL, bandwidths_of, bind, chosen_kernel, ladder
from .._losses.mmd import check_two_rows
from .._tables.changes import Change, change_of
from .._tables.dependence import dependence_of
from .._tables.table import Table, encoded_table, group_labels
from .._tables.views import View
from ..kernels import Gaussian, Kernel, Sigmas
from . import splits as splitting
from .columns import ColumnTests, step_down
from .permutations import (
    exact_where_ties_are_likely,
    has_no_spread,
    kernel_size,
    largest_standardised,
    permute,
    pvalues,
)
from .results import Column, MMDTestResult
from .separation import Separation, Take, separation, separation_of_content
from .splits import Splits

STANDS_OUT = 0.05  # a column's p-value
JOINT_SHARE = 0.25  # of the level, for a table; the rest goes to its single columns
USUAL_LEVEL, LEAST_MIXED_GROUPS = 0.05, 10
NOTABLE = 2.0  # deviations, under which a column's content is not given a size
TABLE_PAIRS = 20_000_000  # by default, as each column is also tested on every row


class Findings(NamedTuple):
    """A result, and what the command line says beyond it."""

    result: MMDTestResult
    splits: Splits
    joint_pvalue: float
    separation: Separation | None
    changes: dict[str, Change]
    permuted: str | None  # in words, unless it was single rows
    capped: str | None  # a note, if the kernel did not meet every pair


def mmd_test(
    a: Any,
    b: Any,
    *,
    sigmas: Sigmas | None = None,
    kernel: Kernel | None = None,
    permutations: int = 999,
    pairs: int | None = None,
    groups: Any = None,
    block: int | None = None,
    seed: Seed = None,
    backend: str = "auto",
    precision: str = "float32",
) -> MMDTestResult:
    """Test whether `a` and `b` come from the same distribution, in memory linear in the rows.

    By default, five bandwidths from ⅛ to 2 times the median distance are each standardised and the largest is
    tested. Every permutation is treated alike, so the level holds. Frames are also tested by column,
    and where their rows depend on each other, groups or blocks are chosen and named in `notes`.

    Args:
        a, b: Sets of shape (n, ...) and (m, ...), or two pandas or Polars frames. A column that only one
            frame has is a difference.
        sigmas, kernel: One kernel, in place of both the default and the verdict's tests of columns.
        permutations: How many random splits to compare the real one with.
        pairs: Caps the kernel's work, by comparing rows within random blocks. By default there is no cap,
            except 2e7 for tables under the default kernel.
        groups: For rows that are not independent: a pair of label arrays, one for each set, or a column's
            name. Whole groups are permuted.
        block: For series: runs of this many consecutive rows are permuted whole. 1 declares the rows
            independent.
        seed: An integer or a `torch.Generator`; by default, torch's global generator.
        backend, precision: See `mmd2`.

    Returns:
        An `MMDTestResult`, whose statistic is the unbiased MMD² under the sum of the kernels in its `sigmas`.

    Raises:
        ValueError: For NaN in an array, a set of one row, frames with no column in common, or too few
            of the given groups or blocks.

    Example:
        >>> fastmmd.mmd_test(torch.randn(200, 3), 2 * torch.randn(200, 3), seed=0).pvalue
        0.001
    """
    options = check_options(backend, precision)
    chosen = None if sigmas is None and kernel is None else chosen_kernel("sigmas", sigmas, kernel, None)
    ignored = []
    if isinstance(groups, str):
        if not (is_frame(a) and is_frame(b)):
            raise TypeError(f"groups={groups!r} names a column, so a and b must be data frames")
        ignored = [groups]
        groups = group_labels({"a": a, "b": b}, groups)
    table = encoded_table({"a": a, "b": b}, ignored=ignored, unshared_allowed=True)
    findings = compare(table or (a, b), chosen, permutations, pairs, groups, block, seed, options)
    if is_undecided(findings, USUAL_LEVEL):
        message = f"too few to tell, as no p-value could reach {USUAL_LEVEL}. {findings.permuted}"
        if groups is not None or block is not None:
            raise ValueError(
                f"no difference could ever be found: there are too few groups or blocks. {findings.permuted}"
            )
        warnings.warn(f"the rows are {message} Pass block=1 if they are independent.", stacklevel=2)
    return findings.result


def is_undecided(findings: Findings, level: float) -> bool:
    unshared = any(name not in findings.changes for name, _ in findings.result.columns)
    return findings.splits.grouped and findings.splits.least_pvalue() > level and not unshared


@torch.no_grad()
def compare(
    data: Table | tuple[Any, Any],
    kernel: Kernel | None,
    permutations: int,
    pairs: int | None,
    groups: Any,
    block: int | None,
    seed: Seed,
    options: Options,
    device: str = "cpu",
) -> Findings:
    """`device` is for a table's kernel; arrays stay where they are."""
    table = data if isinstance(data, Table) else None
    source = random_source(seed)
    (n, m), take = _rows_of(data, device)
    pairs = TABLE_PAIRS if table and pairs is None and kernel is None else pairs
    splits, permuted, kept_variance = _splits(table, (n, m), pairs, groups, block, source)
    joint = _JointTest(take, splits, kernel, options)
    single = ColumnTests(table, splits) if table else None

    def statistics(count: int, first: bool) -> Tensor:
        members = splits.draw(count, first, source)
        return torch.cat([joint.statistics(members), *([single.statistics(members)] if single else [])])

    of_joint, of_views = permute(statistics, permutations, len(splits.sizes)).tensor_split(
        [joint.outputs + 1]
    )
    if single and kept_variance is not None:  # The real split has the variance that the blocks lose.
        of_joint[1:, 0] = torch.lerp(of_joint[1:].amin(1), of_joint[1:, 0], kept_variance.min())
        of_views[:, 0] *= kept_variance[[each.column for each in single.tested]]
    joint_pvalues = overall = pvalues(largest_standardised(of_joint[1:], joint.noise))
    apart = joint.bound and separation(joint.for_witness(), take, splits, source, options)
    size, columns, changes = apart.size.value if apart else 0.0, [], {}
    if table and single:
        deviates, fired = single.deviates(of_views)
        if kernel is None:
            smaller = torch.minimum(
                joint_pvalues / JOINT_SHARE, pvalues(deviates.amax(0)) / (1 - JOINT_SHARE)
            )
            overall = pvalues(-smaller * len(smaller))
        changes = _changes(table, fired, splits, source)
        for (name, change), pvalue in zip(changes.items(), step_down(deviates), strict=True):
            columns.append(Column(name, pvalue)._with(change.size, change.description))
        for name, owner in table.unshared.items():
            overall[0] = 1 / len(overall)
            columns.append(Column(name, overall[0].item())._with(1.0, f"only {owner} has it"))
        columns.sort(key=lambda column: (column.pvalue, -column.size))
        # Many categories have a large size by chance alone, so a column counts only if it stands out.
        stand_out = [
            column for column in columns if column.pvalue <= STANDS_OUT or column.name in table.unshared
        ]
        size = max([size, *(column.size for column in stand_out)])

    capped = None
    if pairs is not None and (n + m) ** 2 > 2 * pairs:
        how = (
            "a sample of the rows"
            if splits.kernel_rows.numel() < 0.9 * (n + m)
            else "rows within random blocks"
        )
        capped = f"The kernel compared {how}, to stay within {pairs:g} pairs."
        capped += " Each column was tested on every row." * bool(table)
    result = MMDTestResult(
        statistic=of_joint[0, 0].item(),
        pvalue=overall[0].item(),
        sigmas=joint.sigmas,
        columns=tuple(columns),
        size=size,
        null_distribution=of_joint[0, 1:].clone(),
        notes=(*(table.notes() if table else ()), *filter(None, (capped, permuted))),
    )
    return Findings(result, splits, joint_pvalues[0].item(), apart, changes, permuted, capped)


def _rows_of(data: Table | tuple[Any, Any], device: str) -> tuple[list[int], Take]:
    """How many each set has, and a way to get some with no copy of them all."""
    if isinstance(data, Table):
        a, b = torch.from_numpy(data.columns[0].codes).split(data.counts)
        check_two_rows("mmd_test", 0, a=a, b=b)
        return data.counts, lambda rows: data.take(rows).to(device)
    a, b = (rows[0] for rows in sample_sets(0, a=data[0], b=data[1])[0])
    check_finite(a=a, b=b)
    check_two_rows("mmd_test", 0, a=a, b=b)

    def take(rows: Tensor) -> Tensor:
        rows = rows.to(a.device)
        taken = a.index_select(0, rows.clamp(max=len(a) - 1))
        for places in (rows >= len(a)).nonzero()[:, 0].split(4096):
            taken[places] = b[rows[places] - len(a)]
        return taken

    return [len(a), len(b)], take


def _changes(
    table: Table, fired: list[list[tuple[float, View]]], splits: Splits, source: torch.Generator | None
) -> dict[str, Change]:
    of_content = [
        separation_of_content(column, splits, source).size
        if any(view.name == "content" and deviate > NOTABLE for deviate, view in views)
        else None
        for column, views in zip(table.columns, fired, strict=True)
    ]
    changes = table.map(change_of, fired, [splits.independent_share] * len(fired), of_content)
    return dict(zip(table.names, changes, strict=True))


def _splits(
    table: Table | None,
    counts: tuple[int, int],
    pairs: int | None,
    groups: Any,
    block: int | None,
    source: torch.Generator | None,
) -> tuple[Splits, str | None, Tensor | None]:
    """With what they permute in words, and for each column the share of its variance that they keep."""
    if groups is not None and block is not None:
        raise ValueError("groups and block were both given; give one")
    if groups is not None or (block is not None and block != 1):
        labels = groups if block is None else splitting.runs_of_rows(*counts, block)
        units = "Whole groups" if block is None else f"Blocks of {block:,} rows"
        return splitting.of_groups(*counts, labels, pairs, source), f"{units} were permuted.", None
    if table is None or block or (found := dependence_of(table)) is None:
        return splitting.of_rows(*counts, pairs, source), None, None
    splits = splitting.of_groups(*counts, found.groups, pairs, source)
    if splits.least_pvalue() > 1e-3:  # Groups of quite other sizes are a change in their own right.
        mixed = splitting.of_groups(*counts, found.groups, pairs, source, like_sizes=math.inf)
        splits = mixed if min(map(len, map(np.unique, found.groups))) >= LEAST_MIXED_GROUPS else splits
    return splits, f"{found.units} were permuted, as {found.reason}.", torch.from_numpy(found.kept_variance)


class _JointTest:
    """The unbiased MMD² of whole rows, for many splits."""

    def __init__(self, take: Take, splits: Splits, kernel: Kernel | None, options: Options) -> None:
        self.splits, self.options, self.adaptive = splits, options, kernel is None
        self.bound: BoundKernel | None = None
        self.sigmas: tuple[float, ...] = ()
        self.outputs, self.noise = 1, 1.0
        pooled = take(splits.kernel_rows.flatten()).unflatten(0, splits.kernel_rows.shape)
        every = [pooled.view(1, -1, pooled.shape[2])]
        if has_no_spread(kernel or MEDIAN_KERNEL, *every):
            return
        kernel = kernel or Gaussian(ladder(every, options, 5, 4.0, "median")[0] / 2)
        self.bound = bound = bind(kernel, every, options)._replace(learned=False)
        if not bound.rates.isfinite().all():
            raise ValueError("sigmas must be positive and finite")
        self.pooled = exact_where_ties_are_likely(bound, pooled)
        self.sigmas = bandwidths_of(kernel, bound)
        self.units = splits.unit_of_row[splits.kernel_rows[0]]
        smaller = min(in_a := int(splits.in_a[self.units].sum()), len(self.units) - in_a)
        self.outputs = bound.bandwidths if self.adaptive else 1
        self.noise = 1e-6 * kernel_size(bound, every[0]) / smaller / len(pooled)

    def for_witness(self) -> BoundKernel:
        """The narrowest default bandwidths see little but a row itself."""
        assert self.bound is not None
        return self.bound._replace(rates=self.bound.rates[:, 2:]) if self.adaptive else self.bound

    def statistics(self, members: Tensor) -> Tensor:
        """The statistic itself, and then each output on the scale at which splits are compared."""
        if self.bound is None:
            return torch.zeros(2, members.shape[1], dtype=torch.float64, device="cpu")
        kernel = self.bound._replace(rates=self.bound.rates.expand(len(self.pooled), -1))
        each = permuted_statistics(
            kernel, self.pooled, members[self.units], self.adaptive, self.options
        ).cpu()
        n, scales = self.splits.scales(members)
        scales = scales * n * (len(self.splits.unit_of_row) - n)
        return torch.cat(
            [
                each.sum(0, keepdim=True),
                each * scales / (self.splits.n * (len(self.splits.unit_of_row) - self.splits.n)),
            ]
        )


def permuted_statistics(
    kernel: BoundKernel, pooled: Tensor, members: Tensor, per_bandwidth: bool, options: Options
) -> Tensor:
    """(bandwidths, splits) unbiased MMD², averaged over the blocks of `pooled`.

    With v = membership − n/N, the statistic is a combination of vᵀKv, 1ᵀKv and 1ᵀK1. Centring v takes the
    large, constant part of K out of the float32 products.
    """
    total = pooled.shape[1]
    n = members.sum(0).to(pooled.device, torch.float64).clamp(2, total - 2)
    share, m = (n / total).to(pooled.dtype), total - n
    quadratic, linear, constant = quadratic_forms(
        kernel, pooled, members.to(pooled).sub_(share), per_bandwidth, options
    )
    p, q = share.double(), 1 - share.double()
    within_a, within_b, across = 1 / (n * (n - 1)), 1 / (m * (m - 1)), 1 / (n * m)
    statistics = (within_a + within_b + 2 * across) * quadratic
    statistics += 2 * (p * within_a - q * within_b + (p - q) * across) * linear
    statistics += (p * p * within_a + q * q * within_b - 2 * p * q * across) * constant
    return statistics / len(pooled)
