"""What the permutation tests share."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._checks import check_count
from .._engine.ops import BoundKernel, scattered_rows
from .._engine.task import is_custom, spans
from .._inputs import shuffled
from ..kernels import Kernel
from .results import MMDTestResult

CHUNK_ENTRIES = 1 << 24  # of the vectors that share one pass over the kernel
FLOAT64_ROWS = 256  # So few rows cost nothing in float64, and have few enough splits to tie.
PROBE_ROWS = 32  # Rows repeat if, among this many, each is alike to one other on average.
LEAST_PAIRS, LEAST_BLOCK_ROWS = 1000, 16
TIE = 1e-4  # of the null deviation: rounding must not split statistics that are equal


def exact_where_ties_are_likely(kernel: BoundKernel, rows: Tensor) -> Tensor:
    """The rows in float64 if they are few or repeat, where rounding would otherwise decide between ties."""
    if rows.shape[0] * rows.shape[1] <= FLOAT64_ROWS or is_custom(kernel.profile):  # Its flatness is unknown.
        return rows.double()
    probe = scattered_rows(rows[:1], PROBE_ROWS)[0].double()
    squares = torch.pdist(probe).square()
    if kernel.profile.traits.bounded:
        squares = squares * kernel.rates[0].max()
    else:  # Such a kernel has no bandwidth, and rounds relative to its own size.
        squares = squares / (squares if kernel.profile.radial else probe.square().sum(1)).max().clamp(
            min=1e-300
        )
    more = kernel.bandwidths - 1  # Each further bandwidth adds its own rounding.
    repeated = (squares < 1e-8 + 2e-6 * more).sum() >= PROBE_ROWS // 2
    return rows.double() if repeated or squares.max() < 5e-3 * more else rows


def has_no_spread(kernel: Kernel, *sets: Tensor) -> bool:
    """Whether the kernel asks for a bandwidth of rows that are all equal."""
    return isinstance(getattr(kernel, "sigmas", None), str) and all(
        (part == sets[0][:, :1]).all() for rows in sets for part in (rows[:, :PROBE_ROWS], rows)
    )


def block_sizes(n: int, m: int, pairs: int | None) -> tuple[int, int, int]:
    """How many equal blocks have at most `pairs` pairs between them, and each block's rows from each set."""
    if pairs is not None:
        check_count("pairs", pairs, least=LEAST_PAIRS)
    if pairs is None or (n + m) ** 2 <= 2 * pairs:
        return 1, n, m
    # Where the budget would leave a block too few rows of a set, the larger set gives up rows.
    while (count := -(-((n + m) ** 2) // (2 * int(pairs)))) > max(1, min(n, m) // LEAST_BLOCK_ROWS):
        n, m = (n * 7 // 8, m) if n > m else (n, m * 7 // 8)
    return count, n // count, m // count


def in_blocks(sets: list[Tensor], pairs: int | None, source: torch.Generator | None) -> list[Tensor]:
    """The sets dealt at random into those blocks, as a batch of problems."""
    count, *each = block_sizes(sets[0].shape[1], sets[1].shape[1], pairs)
    if each == [rows.shape[1] for rows in sets]:
        return sets
    picks = (shuffled(rows.shape[1], source)[: count * size] for rows, size in zip(sets, each, strict=True))
    return [rows[0, order.to(rows.device).view(count, -1)] for rows, order in zip(sets, picks, strict=True)]


def kernel_size(kernel: BoundKernel, rows: Tensor) -> float:
    """How large the kernel's values get on these rows, which sets the size of their rounding errors."""
    if kernel.profile.traits.bounded:
        return 1.0
    moved = rows - rows.mean(1, keepdim=True) if kernel.profile.radial else rows
    largest = torch.linalg.vector_norm(moved.double(), dim=2).max().square().reshape(1, 1, 1)
    return max(
        1e-300,
        kernel.profile.evaluate(torch.cat([largest, 0 * largest], 2), kernel.rates[:1]).abs().max().item(),
    )


def permute(statistics: Callable[[int, bool], Tensor], permutations: int, rows: int) -> Tensor:
    """The driver of all three tests: some statistics of the real data, in column 0, and of each permutation.

    `statistics(count, first)` gives them for `count` permutations, which the real data lead if `first`. It is
    asked for as many at once as vectors of `rows` entries fit in memory.
    """
    check_count("permutations", permutations, least=1)
    sizes = spans(permutations + 1, max(256 if rows > 1 << 16 else 1024, CHUNK_ENTRIES // max(rows, 2048)))
    table = torch.cat([statistics(span.stop - span.start, span.start == 0).cpu() for span in sizes], 1)
    if not table.isfinite().all():
        raise ValueError("the kernel's values overflow on these data; scale them down")
    return table


def largest_standardised(statistics: Tensor, noise: float) -> Tensor:
    """A spread under `noise` is only rounding, which must not be scaled up into a signal."""
    return (
        (statistics - statistics.mean(1, keepdim=True)) / statistics.std(1, keepdim=True).clamp(min=noise)
    ).amax(0)


def pvalues(scores: Tensor) -> Tensor:
    """For each standardised score, the share of all that are as large. The real one is the first."""
    return (len(scores) - torch.searchsorted(scores.sort().values, scores - TIE)).double() / len(scores)


def result_of(statistics: Tensor, noise: float, name: str, sigmas: tuple[float, ...]) -> MMDTestResult:
    """For what `permute` gave: the largest standardised statistic is tested, and their sum is reported."""
    total = statistics.sum(0)
    pvalue = pvalues(largest_standardised(statistics, noise))[0].item()
    return MMDTestResult(total[0].item(), pvalue, sigmas, statistic_name=name, null_distribution=total[1:])


def result_without_spread(permutations: int, name: str) -> MMDTestResult:
    return result_of(
        permute(lambda count, first: torch.zeros(1, count, dtype=torch.float64), permutations, 1),
        1.0,
        name,
        (),
    )
