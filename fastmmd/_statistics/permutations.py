"""What the permutation tests share."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._autograd import BoundKernel, matrix, product
from .._inputs import Options, check_count, shuffled
from .._progress import tracked
from ..backends.repeats import rounds_alike
from ..backends.tasks import BlockWeights, spans
from ..kernels import Kernel

CPU_PANEL_ROWS, DEVICE_PANEL_ROWS = 640, 4096
CHUNK_ENTRIES = 1 << 24  # of the vectors that share one pass over the kernel
FLOAT64_ROWS = 256  # So few rows cost nothing in float64, and have few enough splits to tie.
LEAST_PAIRS, LEAST_BLOCK_ROWS = 1000, 16
TIE = 1e-4  # of the null deviation: rounding must not split statistics that are equal


def exact_where_ties_are_likely(kernel: BoundKernel, rows: Tensor) -> Tensor:
    """The rows in float64 if they are few or repeat, where rounding would otherwise decide between ties."""
    few = rows.shape[0] * rows.shape[1] <= FLOAT64_ROWS
    return (
        rows.double()
        if few or rounds_alike(kernel.profile, rows[:1], kernel.rates[:1], BlockWeights())
        else rows
    )


def has_no_spread(kernel: Kernel, *sets: Tensor) -> bool:
    """Whether the kernel asks for a width of rows that are all equal."""
    return isinstance(getattr(kernel, "sigmas", None), str) and all(
        (rows == sets[0][:, :1]).all() for rows in sets
    )


def in_blocks(sets: list[Tensor], pairs: int | None, source: torch.Generator | None) -> list[Tensor]:
    """The sets dealt at random into equal problems that together have at most `pairs` pairs."""
    n, m = (rows.shape[1] for rows in sets)
    if pairs is not None:
        check_count("pairs", pairs, least=LEAST_PAIRS)
    if pairs is None or (n + m) ** 2 <= 2 * pairs:
        return sets
    # Where the budget would leave a block too few rows of a set, the larger set gives up rows.
    while (count := -(-((n + m) ** 2) // (2 * int(pairs)))) > max(1, min(n, m) // LEAST_BLOCK_ROWS):
        n, m = (n * 7 // 8, m) if n > m else (n, m * 7 // 8)
    picks = (
        shuffled(rows.shape[1], source)[: kept // count * count]
        for rows, kept in zip(sets, (n, m), strict=True)
    )
    return [rows[0, order.to(rows.device).view(count, -1)] for rows, order in zip(sets, picks, strict=True)]


def kernel_size(kernel: BoundKernel, rows: Tensor) -> float:
    """How large the kernel's values get on these rows, which sets the size of their rounding errors."""
    if kernel.profile.traits.bounded:
        return 1.0
    moved = rows - rows.mean(1, keepdim=True) if kernel.profile.radial else rows
    largest = torch.linalg.vector_norm(moved.double(), dim=2).max().square().reshape(1, 1, 1)
    return max(1e-300, kernel.profile.evaluate(largest, kernel.rates[:1]).abs().item())


def quadratic_forms(
    kernel: BoundKernel, rows: Tensor, members: Tensor, centre: float, per_width: bool, options: Options
) -> tuple[Tensor, Tensor]:
    """vᵀKv and 1ᵀKv without self-pairs for v = members − centre: (widths, splits), summed over problems."""
    total = rows.shape[1]
    vectors = rows.new_ones(total, members.shape[1] + 1)
    vectors[:, 1:].copy_(members).sub_(centre)
    widths = list(kernel.single()) if per_width else [kernel]
    quadratic, linear = kernel.rates.new_zeros(2, len(widths), vectors.shape[1] - 1)
    for span in tracked(spans(total, DEVICE_PANEL_ROWS if rows.is_cuda else CPU_PANEL_ROWS)):
        # K is symmetric: take a panel against itself and all later rows, and count the later ones twice.
        own = vectors[span].to(torch.float64, copy=True)
        vectors[span] /= 2
        left, right, later = rows[:, span], rows[:, span.start :], vectors[span.start :]
        if len(rows) == 1:
            products = list(product(kernel, left, right, later[None], options, per_width)[0])
        else:  # All problems meet the same vectors, so their kernels can be added first.
            products = [_summed_gram(each, left, right, options) @ later.double() for each in widths]
        for index, (found, each) in enumerate(zip(products, widths, strict=True)):
            found = found.double().addcmul_(diagonal(each, left).sum(0)[:, None], own, value=-0.5)
            linear[index] += (found.sum(0) + found[:, 0] @ own)[1:]
            quadratic[index] += 2 * found.mul_(own).sum(0)[1:]
    return quadratic, linear


def diagonal(kernel: BoundKernel, rows: Tensor) -> Tensor:
    """k(z, z) for each row, in float64 and without derivatives."""
    t = (rows[:, :, :0] if kernel.profile.radial else rows).detach().double().square().sum(2, keepdim=True)
    return kernel.profile.evaluate(t, kernel.rates.detach())[:, :, 0]


def _summed_gram(kernel: BoundKernel, left: Tensor, right: Tensor, options: Options) -> Tensor:
    total = kernel.rates.new_zeros(left.shape[1], right.shape[1])
    for part in tracked(spans(len(left), max(1, (CHUNK_ENTRIES >> 2) // total.numel()))):
        total += matrix(kernel._replace(rates=kernel.rates[part]), left[part], right[part], options).sum(0)
    return total


def in_chunks(statistics: Callable[[int, bool], Tensor], permutations: int, rows: int) -> Tensor:
    """`statistics(count, first)` gives (statistics, count) values; if `first`, the real ones lead them."""
    sizes = spans(permutations + 1, max(1024, CHUNK_ENTRIES // max(rows, 2048)))
    found = torch.cat([statistics(span.stop - span.start, span.start == 0) for span in sizes], 1)
    if not found.isfinite().all():
        raise ValueError("the kernel's values overflow on these data; scale them down")
    return found


def largest_standardised(statistics: Tensor, noise: float) -> Tensor:
    """A spread under `noise` is only rounding, which must not be scaled up into a signal."""
    return (
        (statistics - statistics.mean(1, keepdim=True)) / statistics.std(1, keepdim=True).clamp(min=noise)
    ).amax(0)


def pvalues(scores: Tensor) -> Tensor:
    """For each standardised score, the share of all that are as large. The real one is the first."""
    return (len(scores) - torch.searchsorted(scores.sort().values, scores - TIE)).double() / len(scores)
