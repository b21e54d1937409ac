"""A permutation test of independence in which one pass over the kernels serves n permutations.

After the rows are shuffled, moving y round by s places is a permutation like any other. Along each wrapped
diagonal of the two gram matrices that is a circular correlation, which a Fourier transform gives for every s.
"""

from typing import Any

import torch
from torch import Tensor

from .._autograd import BoundKernel, margins, matrix
from .._frames import as_rows
from .._inputs import Options, check_count, check_finite, check_options, random_source, shuffled
from .._progress import tracked
from ..backends.tasks import spans
from ..kernels import Kernel, Sigmas
from .bandwidths import MEDIAN_KERNEL, bind, chosen_kernel
from .dependence import paired_sets
from .permutations import (
    diagonal,
    exact_where_ties_are_likely,
    has_no_spread,
    kernel_size,
    largest_standardised,
    pvalues,
)
from .two_sample import MMDTestResult, widths_of

BAND = 256  # diagonals at a time


@torch.no_grad()
def hsic_test(
    x: Any,
    y: Any,
    *,
    sigmas: Sigmas | None = None,
    kernel: Kernel | None = None,
    y_sigmas: Sigmas | None = None,
    y_kernel: Kernel | None = None,
    permutations: int = 999,
    seed: int | None = None,
    backend: str = "auto",
    precision: str = "float32",
) -> MMDTestResult:
    """Test whether the paired rows of `x` and `y` are independent. The statistic is `hsic(x, y)`."""
    options, source = check_options(backend, precision), random_source(seed)
    check_count("permutations", permutations, least=1)
    sets, _ = paired_sets(0, as_rows(x=x)[0]["x"], as_rows(y=y)[0]["y"])
    check_finite(x=sets[0], y=sets[1])
    kernels = (
        chosen_kernel("sigmas", sigmas, kernel, MEDIAN_KERNEL),
        chosen_kernel("y_sigmas", y_sigmas, y_kernel, MEDIAN_KERNEL),
    )
    if any(map(has_no_spread, kernels, sets)):
        return MMDTestResult(0.0, 1.0, ())
    n, order = sets[0].shape[1], shuffled(sets[0].shape[1], source)
    first, second = (
        _Centred(bind(chosen, [rows], options, name), rows, options)
        for chosen, rows, name in zip(kernels, sets, ("sigmas", "y_sigmas"), strict=True)
    )
    # The first order keeps the pairs. Further ones are needed only if there are more permutations than rows.
    orders = [order, *(shuffled(n, source) for _ in range(permutations // n))]
    every = torch.cat([_all_shifts(first, order, second, other) for other in orders]) / n**2
    chosen = torch.cat(
        [every[:1], every[1:][shuffled(len(every) - 1, source)[:permutations].to(every.device)]]
    )
    if not chosen.isfinite().all():
        raise ValueError("the kernel's values overflow on these data; scale them down")
    noise = 1e-7 * kernel_size(first.kernel, first.rows) * kernel_size(second.kernel, second.rows) / n
    found = pvalues(largest_standardised(chosen[None], noise))[0].item()
    return MMDTestResult(every[0].item(), found, widths_of(kernels[0], first.kernel))


class _Centred:
    """H K H, by its wrapped diagonals."""

    def __init__(self, kernel: BoundKernel, rows: Tensor, options: Options) -> None:
        self.kernel, self.options = kernel._replace(learned=False), options
        self.rows = exact_where_ties_are_likely(kernel, rows) if kernel.profile.radial else rows.double()
        means = (margins(kernel, self.rows, None, options)[0] + diagonal(kernel, rows))[0] / rows.shape[1]
        self.effects = (means - means.mean() / 2).to(self.rows.dtype)

    def band(self, order: Tensor, offsets: slice) -> Tensor:
        """(offsets, n): entry (d, i) pairs the rows at places i and i + d of `order`."""
        n, width, device = len(order), offsets.stop - offsets.start, self.rows.device
        height = min(n, BAND)
        starts = torch.arange(0, n, height, device=device)[:, None]
        left = order.to(device)[(starts + torch.arange(height, device=device)) % n]
        right = order.to(device)[(starts + offsets.start + torch.arange(height + width, device=device)) % n]
        kernel = self.kernel._replace(rates=self.kernel.rates.expand(len(starts), -1))
        tiles = matrix(kernel, self.rows[0, left], self.rows[0, right], self.options)
        tiles.sub_(self.effects[left].unsqueeze(2)).sub_(self.effects[right].unsqueeze(1))
        skewed = tiles.as_strided((width, len(starts), height), (1, tiles.stride(0), tiles.stride(1) + 1))
        return skewed.reshape(width, -1)[:, :n]


def _all_shifts(first: _Centred, first_order: Tensor, second: _Centred, second_order: Tensor) -> Tensor:
    """Σ_ij K_ij L_(i+s)(j+s) for each s."""
    n, spectrum = len(first_order), torch.zeros((), dtype=torch.complex128, device=first.rows.device)
    for offsets in tracked(spans(n // 2 + 1, BAND)):
        distances = torch.arange(offsets.start, offsets.stop, device=first.rows.device)[:, None]
        copies = 2 - (2 * distances % n == 0).int()  # The diagonals d and n − d hold the same pairs.
        left, right = (
            torch.fft.rfft(first.band(first_order, offsets) * copies),
            torch.fft.rfft(second.band(second_order, offsets)),
        )
        spectrum = spectrum + (left.conj() * right).sum(0).to(torch.complex128)
    return torch.fft.irfft(spectrum, n)
