"""Kernel entropies: how many modes a set has, and how many two sets share."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._engine.ops import AnyKernel, BoundKernel, LazyKernel, matrix, pair_sum, resolved
from .._engine.torch_compat import is_transformed
from .._inputs import (
    Array,
    Layout,
    Options,
    check_count,
    check_options,
    check_positive,
    checked,
    random_source,
    sample_sets,
    shuffled,
)
from ..kernels import Kernel, Sigmas
from .bandwidths import bind_lazily, chosen_kernel, score_shape
from .mmd import PairSum
from .spectra import nuclear_norm

SPECTRUM_ENTRIES = 1 << 28
FAINT = 1e-150  # A gram matrix whose largest entry is smaller may have lost others to underflow.


def rke(
    a: Array,
    *,
    sigma: Sigmas | None = None,
    kernel: Kernel | None = None,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """Rényi kernel entropy of order 2, −log mean(k²): exact, differentiable, in linear memory.

    A sequence of bandwidths gives one score for each. A `kernel` gives one score, scaled to a unit diagonal.
    """
    sets, layout = sample_sets(batch_dims, a=a)
    return 0 - mean_square_by(pair_sum, sets, layout, sigma, kernel, check_options(backend, precision)).log()


def mode_count(
    a: Array,
    *,
    sigma: Sigmas | None = None,
    kernel: Kernel | None = None,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """exp(`rke`): the number of equally likely, well-separated modes that would have this entropy."""
    sets, layout = sample_sets(batch_dims, a=a)
    return mean_square_by(
        pair_sum, sets, layout, sigma, kernel, check_options(backend, precision)
    ).reciprocal()


def mean_square_by(
    summed: PairSum,
    sets: list[Tensor],
    layout: Layout,
    sigma: Sigmas | None,
    kernel: Kernel | None,
    options: Options,
) -> Tensor:
    """mean(k²) for a kernel scaled to a unit diagonal, in the shape of the result."""
    bound, (rows,) = _with_unit_diagonal(sets, sigma, kernel, options)
    squared = bound._replace(profile=bound.profile._replace(squared=True))
    settings = {
        "average": True,
        "per_bandwidth": kernel is None,
        "float32_total": layout.dtype is torch.float32,
    }
    mean = summed(squared, rows, rows, options, "own", **settings)
    if kernel is not None and bound.bandwidths > 1:
        mean = mean / bound.bandwidths**2
    return layout.restore(mean, *score_shape(sigma, mean.shape[1]))


def rrke(
    a: Array,
    b: Array,
    *,
    sigma: Sigmas | None = None,
    kernel: Kernel | None = None,
    subsample: int | None = None,
    seed: int = 0,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """Relative Rényi kernel entropy, −2 log ‖K_ab / √(nm)‖_*: 0 for equal sets, larger as they share less.

    It uses every row, up to n·m = 2²⁸. `subsample` draws that many rows of each set by `seed`, which
    biases the score upward.
    """
    options = check_options(backend, precision)
    sets, layout = sample_sets(batch_dims, a=a, b=b)

    def score(gram: Tensor, log_scale: Tensor) -> Tensor:
        return math.log(gram.numel()) - 2 * (nuclear_norm(gram).log() + log_scale)

    return _spectral_scores("rrke", score, _subsampled(sets, subsample, seed), layout, sigma, kernel, options)


def vendi(
    a: Array,
    *,
    sigma: Sigmas | None = None,
    kernel: Kernel | None = None,
    order: float = 1,
    subsample: int | None = None,
    seed: int = 0,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """The exponential of the Rényi entropy of the eigenvalues of K/n, for a positive or infinite `order`.

    Order 2 is `mode_count` and has no size limit. Other orders use every row, up to 16,384; `subsample`
    draws that many by `seed`, which biases the score downward.
    """
    options = check_options(backend, precision)
    order = order if order == math.inf else check_positive("order", order)
    sets, layout = sample_sets(batch_dims, a=a)
    sets = _subsampled(sets, subsample, seed)
    if order == 2:
        return mean_square_by(pair_sum, sets, layout, sigma, kernel, options).reciprocal()

    def score(gram: Tensor, log_scale: Tensor) -> Tensor:
        shares = torch.linalg.eigvalsh(gram) * (log_scale.exp() / len(gram))
        # Rounding turns zero eigenvalues into noise, which a low order would count as modes.
        real = shares > shares[-1] * 8 * math.sqrt(len(shares)) * torch.finfo(shares.dtype).eps
        logs = torch.where(real, shares, 1).log()
        if order == math.inf:
            return 1 / shares[-1]
        if order == 1:
            return torch.exp(-(shares * logs).sum())
        return torch.exp(torch.logsumexp(torch.where(real, order * logs, -math.inf), 0) / (1 - order))

    return _spectral_scores("vendi", score, sets, layout, sigma, kernel, options)


def _with_unit_diagonal(
    sets: list[Tensor], sigma: Sigmas | None, kernel: Kernel | None, options: Options
) -> tuple[AnyKernel, list[Tensor]]:
    """A kernel and sets for which each width has k(z, z) = 1."""
    bound = bind_lazily(chosen_kernel("sigma", sigma, kernel, None), sets, options, "sigma")
    profile = bound.profile
    if profile.traits.bounded:
        return bound, sets
    if profile.radial:
        raise ValueError(f"{kernel} is 0 on the diagonal, so it gives no diversity score; try Laplace")

    def direction(rows: Tensor) -> Tensor:
        lifted = rows.double() * math.sqrt(kernel._rate(rows.shape[2]))  # type: ignore[union-attr]
        lifted = torch.nn.functional.pad(
            lifted, (0, int(profile.offset > 0)), value=math.sqrt(profile.offset)
        )
        lengths = torch.linalg.vector_norm(lifted, dim=2, keepdim=True)
        return (lifted / checked(lengths, lengths != 0, f"{kernel} needs rows whose length is not zero")).to(
            rows.dtype
        )

    return LazyKernel(profile._replace(offset=0.0), (1.0,)), list(map(direction, sets))


def _subsampled(sets: list[Tensor], count: int | None, seed: int) -> list[Tensor]:
    if count is None:
        return sets
    check_count("subsample", count, least=1)
    source = random_source(seed)
    return [rows[:, shuffled(rows.shape[1], source)[:count].to(rows.device)] for rows in sets]


def _scaled_gram(kernel: BoundKernel, a: Tensor, b: Tensor | None, options: Options) -> tuple[Tensor, Tensor]:
    """One problem's mean kernel matrix over a scale, and the logarithm of that scale."""
    gram, shift = matrix(kernel, a, b, options)[0], a.new_zeros(())
    if kernel.profile.traits.bounded and not is_transformed() and gram.max() < FAINT:
        t = matrix(LazyKernel(kernel.profile.identity(), (1.0,)), a, b, options)[0]
        terms = [kernel.profile.terms(t * rate, 0) for rate in kernel.rates[0]]
        shift = torch.stack([decay.detach().min() for _, decay in terms]).min()  # type: ignore[union-attr]
        gram = sum(factor * (shift - decay).exp() for factor, decay in terms)  # type: ignore[operator, assignment]
    largest = gram.detach().nan_to_num(0).abs().max().clamp(min=1e-300)
    # Tiny entries change no digit, and their products would be subnormal, which is slow.
    scaled = (
        torch.where(gram.abs() > 1e-35 * largest, gram, gram - gram.detach()).nan_to_num(0, 0, 0) / largest
    )
    return scaled, (largest / kernel.rates.shape[1]).log() - shift


def _spectral_scores(
    name: str,
    score: Callable[[Tensor, Tensor], Tensor],
    sets: list[Tensor],
    layout: Layout,
    sigma: Sigmas | None,
    kernel: Kernel | None,
    options: Options,
) -> Tensor:
    n, m = sets[0].shape[1], sets[-1].shape[1]
    if n * m > SPECTRUM_ENTRIES:
        raise ValueError(
            f"{name} needs the spectrum of a dense {n:,} × {m:,} matrix, "
            f"past the limit of {SPECTRUM_ENTRIES:,} entries (16,384 × 16,384); "
            "pass subsample=16384 or fewer, and a seed, to score a random subset"
        )
    # Float32 rounding in K would add about 1e-7·√n to the spectrum's sum.
    unit_kernel, sets = _with_unit_diagonal([rows.double() for rows in sets], sigma, kernel, options)
    bound = resolved(unit_kernel, sets, options)
    scores = []
    for problem in range(len(bound.rates)):
        a, *b, rates = (part[problem : problem + 1] for part in (*sets, bound.rates))
        own, spoilt = bound._replace(rates=rates), sum(0 * part.detach().sum() for part in (a, *b, rates))
        for each in own.each_bandwidth() if kernel is None else [own]:
            scores.append(score(*_scaled_gram(each, a, b[0] if b else None, options)) + spoilt)
    return layout.restore(torch.stack(scores), *score_shape(sigma, bound.bandwidths))
