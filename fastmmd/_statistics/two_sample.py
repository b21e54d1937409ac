"""A permutation test in which all permutations share one pass over the kernel."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine.ops import BoundKernel, pair_sum
from .._engine.resampling import quadratic_forms
from .._frames import as_rows
from .._inputs import Options, check_count, check_finite, check_options, random_source, sample_sets, shuffled
from ..kernels import Gaussian, Kernel, Sigmas
from .bandwidths import MEDIAN_KERNEL, bind, chosen_kernel, ladder
from .columns import ColumnTests, step_down
from .mmd import check_two_rows
from .permutations import (
    exact_where_ties_are_likely,
    has_no_spread,
    in_blocks,
    in_chunks,
    kernel_size,
    largest_standardised,
    pvalues,
)

JOINT_SHARE = 0.25  # of the level, for a table; the rest goes to its single columns


class Column(NamedTuple):
    name: str
    pvalue: float
    """Corrected for the number of columns."""


@dataclass(frozen=True)
class MMDTestResult:
    statistic: float
    """Unbiased, under the sum of the kernels in `sigmas`."""
    pvalue: float
    """Never below 1 / (permutations + 1)."""
    sigmas: tuple[float, ...]
    """Empty for a kernel without widths."""
    columns: tuple[Column, ...] = ()
    """For tables, the most changed first."""


@torch.no_grad()
def mmd_test(
    a: Any,
    b: Any,
    *,
    sigmas: Sigmas | None = None,
    kernel: Kernel | None = None,
    permutations: int = 999,
    pairs: int | None = None,
    seed: int | None = None,
    backend: str = "auto",
    precision: str = "float32",
) -> MMDTestResult:
    """Test whether `a` and `b` come from the same distribution, in memory linear in the rows.

    Given `sigmas` are one mixture kernel. By default, five bandwidths from ⅛ to 2 times the median
    distance are each standardised and the largest is tested; every permutation gets the same treatment,
    so the level holds. Data frames are scaled, and by default also tested column by column. `pairs` caps the
    work by comparing rows within random blocks. Without a `seed`, torch's global generator is used.
    """
    options, source = check_options(backend, precision), random_source(seed)
    check_count("permutations", permutations, least=1)
    adaptive, kernel = (
        sigmas is None and kernel is None,
        chosen_kernel("sigmas", sigmas, kernel, MEDIAN_KERNEL),
    )
    named, table = as_rows(a=a, b=b)
    sets, _ = sample_sets(0, **named)
    check_finite(a=sets[0], b=sets[1])
    check_two_rows("mmd_test", a=sets[0], b=sets[1])
    if has_no_spread(kernel, *sets):
        return MMDTestResult(
            0.0, 1.0, (), tuple(Column(name, 1.0) for name in (table.names if table else ()))
        )
    features = sets[0].shape[2]
    if table is not None:  # The columns' own features ride along, to be dealt into the same blocks.
        sets = [
            torch.cat([rows, own[None].to(rows)], 2) for rows, own in zip(sets, table.scores(), strict=True)
        ]
    sets = in_blocks(sets, pairs, source)
    n, total = sets[0].shape[1], sets[0].shape[1] + sets[1].shape[1]
    # Shuffled, neither a large set's median nor any rounding can depend on which set a row is from.
    order = shuffled(total, source if adaptive else random_source(None if seed is None else ~int(seed)))
    pooled, scores = torch.cat(sets, 1).index_select(1, order.to(sets[0].device)).tensor_split([features], 2)
    every = [pooled.reshape(1, -1, features)]
    kernel = Gaussian(ladder(every, options, 5, 4.0, "median")[0] / 2) if adaptive else kernel
    bound = bind(kernel, every, options)
    if not bound.rates.isfinite().all():
        raise ValueError("sigmas must be positive and finite")
    bound = bound._replace(rates=bound.rates.expand(len(pooled), -1))
    pooled, single = (
        exact_where_ties_are_likely(bound, pooled.contiguous()),
        table and ColumnTests(table, scores),
    )

    def statistics(count: int, first: bool) -> Tensor:
        members = _memberships(n, total, count, first, source).index_select(0, order)
        joint = permuted_statistics(bound, pooled, n, members, adaptive, options)
        return torch.cat([joint, single.deviates(members).to(joint)]) if single else joint

    joint, deviates = in_chunks(statistics, permutations, total).tensor_split(
        [bound.rates.shape[1] if adaptive else 1]
    )
    found = pvalues(
        largest_standardised(joint, 1e-6 * kernel_size(bound, every[0]) / min(n, total - n) / len(pooled))
    )
    if table is not None and adaptive:
        found = pvalues(
            -torch.minimum(found / JOINT_SHARE, pvalues(deviates.amax(0)) / (1 - JOINT_SHARE)) * len(found)
        )
    columns = () if table is None else tuple(Column(table.names[i], p) for i, p in step_down(deviates))
    first, second = (rows[:, :, :features] for rows in sets)
    statistic = pair_sum(bound, first, second, options, average=True, self_pairs=False)
    return MMDTestResult(statistic.mean().item(), found[0].item(), widths_of(kernel, bound), columns)


def widths_of(kernel: Kernel, bound: BoundKernel) -> tuple[float, ...]:
    rates = bound.rates[0].tolist() if hasattr(kernel, "sigmas") else []
    return tuple(math.sqrt(kernel._rate(1) / rate) for rate in rates)


def _memberships(n: int, total: int, count: int, first: bool, source: torch.Generator | None) -> Tensor:
    """(total, count) booleans: which rows count as `a`. If `first`, the real split leads them."""
    members = torch.zeros(count, total, dtype=torch.bool, device="cpu")
    members[: int(first), :n] = True
    for row in members[int(first) :]:
        row.index_fill_(0, shuffled(total, source)[:n], True)
    return members.T.contiguous()


def permuted_statistics(
    kernel: BoundKernel, pooled: Tensor, n: int, members: Tensor, per_bandwidth: bool, options: Options
) -> Tensor:
    """(widths, splits) unbiased MMD², up to a constant for each width.

    With v = membership − n/N, the statistic is a combination of vᵀKv and 1ᵀKv: centring v takes the
    large, constant part of K out of the float32 products.
    """
    total = pooled.shape[1]
    m = total - n
    quadratic, linear = quadratic_forms(
        kernel, pooled, members.to(pooled) - n / total, per_bandwidth, options
    )
    within_a, within_b, across = 1 / (n * (n - 1)), 1 / (m * (m - 1)), 1 / (n * m)
    linear_factor = 2 * (n * within_a - m * within_b + (n - m) * across) / total
    return ((within_a + within_b + 2 * across) * quadratic + linear_factor * linear) / len(pooled)
