"""Kernel entropies: how many modes a set has, and how many two sets share."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .._checks import check_count, check_positive
from .._engine.ops import AnyKernel, BoundKernel, LazyKernel, matrix, pair_sum, resolved
from .._engine.task import Options
from .._engine.torch_compat import is_differentiated, is_transformed
from .._engine.value_checks import checked
from .._inputs import Array, Layout, Seed, check_options, random_source, sample_sets, shuffled
from .._losses.bandwidths import bind_lazily, chosen_kernel, score_shape
from .._losses.mmd import PairSum
from ..kernels import Kernel, Radial, Sigmas
from . import whole_sets
from .spectra import nuclear_norm

SPECTRUM_ENTRIES = 1 << 28  # A larger gram matrix is never stored.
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
    """The Rényi kernel entropy of order 2, −log mean(k²): how diverse a set is. Exact, and in linear memory.

    Args:
        a: Samples of shape (n, ...).
        sigma: The bandwidth of a Gaussian, as `mmd2`'s `sigmas`. A sequence gives one score for each.
        kernel: In place of `sigma`, an object from `fastmmd.kernels`. It is scaled to k(z, z) = 1, so
            `Linear()` is the cosine similarity.
        batch_dims, backend, precision: See `mmd2`.

    Returns:
        A differentiable tensor of the batch's shape, with a last axis if `sigma` is a sequence.

    Raises:
        TypeError, ValueError: Unless just one of `sigma` and `kernel` is given, or for `Energy`.

    Example:
        >>> fastmmd.rke(torch.tensor([0.0, 0.0, 10.0, 10.0]), sigma=1)
        tensor(0.6931)
    """
    sets, layout = sample_sets(batch_dims, a=a)
    mean = mean_square_by(pair_sum, sets, layout, sigma, kernel, check_options(backend, precision))
    return 0 - mean.log() if mean.is_cpu else torch.xlogy(-1.0, mean)  # On a GPU, that saves a launch.


def mode_count(
    a: Array,
    *,
    sigma: Sigmas | None = None,
    kernel: Kernel | None = None,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """exp(`rke`): the number of equally likely, well-separated modes that would have this set's entropy.

    Args:
        a: Samples of shape (n, ...).
        sigma, kernel: See `rke`. Rows much nearer than `sigma` are one mode.
        batch_dims, backend, precision: See `mmd2`.

    Returns:
        A differentiable tensor of the shape that `rke` gives, from 1 to n.

    Raises:
        TypeError, ValueError: As `rke` does.

    Example:
        >>> fastmmd.mode_count(torch.tensor([0.0, 0.0, 10.0, 10.0]), sigma=1)
        tensor(2.)
    """
    sets, layout = sample_sets(batch_dims, a=a)
    return 1 / mean_square_by(pair_sum, sets, layout, sigma, kernel, check_options(backend, precision))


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
    return layout.restore(mean, *score_shape(sigma, bound.bandwidths if kernel is None else 1))


def rrke(
    a: Array,
    b: Array,
    *,
    sigma: Sigmas | None = None,
    kernel: Kernel | None = None,
    subsample: int | None = None,
    seed: Seed = 0,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """The relative Rényi kernel entropy, −2 log ‖K_ab / √(nm)‖_*: 0 for equal sets, more as they differ.

    Past n · m = 2²⁸ it iterates in linear memory, until it is within 0.02, and has no gradient.

    Args:
        a, b: Samples of shapes (n, ...) and (m, ...).
        sigma, kernel: See `rke`.
        subsample: Use this many random rows of each set, which biases the score upward. By default, all are
            used.
        seed: An integer or a `torch.Generator`, for `subsample`.
        batch_dims, backend, precision: See `mmd2`.

    Returns:
        A differentiable tensor of the shape that `rke` gives.

    Raises:
        ValueError: If the iteration falls short, with the error reached, and where `rke` does.

    Example:
        >>> fastmmd.rrke(torch.tensor([0.0, 0.0, 10.0, 10.0]), torch.tensor([0.0, 0.0]), sigma=1)
        tensor(0.6931)
    """
    options = check_options(backend, precision)
    sets, layout = sample_sets(batch_dims, a=a, b=b)

    sets = _subsampled(sets, subsample, seed)
    n, m = sets[0].shape[1], sets[1].shape[1]

    def exact(bound: BoundKernel, a: Tensor, b: Tensor) -> Tensor:
        gram, log_scale = _scaled_gram(bound, a, b, options)
        return math.log(n * m) - 2 * (nuclear_norm(gram).log() + log_scale)

    if n * m <= SPECTRUM_ENTRIES:
        return _each_score(exact, [rows.double() for rows in sets], layout, sigma, kernel, options)
    iterated = _without_gradient("rrke", partial(whole_sets.relative_entropy, options=options))
    return _each_score(iterated, sets, layout, sigma, kernel, options)


def vendi(
    a: Array,
    *,
    sigma: Sigmas | None = None,
    kernel: Kernel | None = None,
    order: float = 1,
    subsample: int | None = None,
    seed: Seed = 0,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """The Vendi score: the exponential of the Rényi entropy of the eigenvalues of K/n.

    Past 16,384 rows it iterates in linear memory, until the entropy is within 0.02, and has no gradient.
    Order 2 and the cosine kernel, `Linear()`, are exact and differentiable at any size.

    Args:
        a: Samples of shape (n, ...).
        sigma, kernel: See `rke`.
        order: Positive, or infinite. Lower orders count rare modes more. Order 2 is `mode_count`.
        subsample: Use this many random rows, which biases the score downward. By default, all are used.
        seed: An integer or a `torch.Generator`, for `subsample`.
        batch_dims, backend, precision: See `mmd2`.

    Returns:
        A differentiable tensor of the shape that `rke` gives, from 1 to n.

    Raises:
        ValueError: If the iteration falls short, with the error reached, and where `rke` does.

    Example:
        >>> fastmmd.vendi(torch.tensor([0.0, 0.0, 0.0, 10.0]), sigma=1)
        tensor(1.7548)
    """
    options = check_options(backend, precision)
    order = order if order == math.inf else check_positive("order", order)
    sets, layout = sample_sets(batch_dims, a=a)
    sets = _subsampled(sets, subsample, seed)
    if order == 2:
        return 1 / mean_square_by(pair_sum, sets, layout, sigma, kernel, options)

    (_, n, features), profile = sets[0].shape, kernel._profile() if isinstance(kernel, Kernel) else None
    is_cosine = profile is not None and not profile.radial and profile.exponent == 1

    def by_covariance(_: BoundKernel, rows: Tensor) -> Tensor:
        return _effective_number(torch.linalg.eigvalsh((rows[0].T @ rows[0]).nan_to_num(0, 0, 0)) / n, order)

    def by_gram(bound: BoundKernel, rows: Tensor) -> Tensor:
        gram, log_scale = _scaled_gram(bound, rows, None, options)
        return _effective_number(torch.linalg.eigvalsh(gram) * (log_scale.exp() / n), order)

    if n * n <= SPECTRUM_ENTRIES or (is_cosine and features < n):
        exact = by_covariance if is_cosine and features < n else by_gram
        return _each_score(exact, [sets[0].double()], layout, sigma, kernel, options)
    iterated = _without_gradient(
        "vendi", lambda bound, a: math.exp(whole_sets.entropy(bound, a, order, options))
    )
    return _each_score(iterated, sets, layout, sigma, kernel, options)


def _effective_number(shares: Tensor, order: float) -> Tensor:
    # Rounding turns zero eigenvalues into noise, which a low order would count as modes.
    real = shares > shares[-1] * 8 * math.sqrt(len(shares)) * torch.finfo(shares.dtype).eps
    logs = torch.where(real, shares, 1).log()
    if order == math.inf:
        return 1 / shares[-1]
    if order == 1:
        return torch.exp(-(shares * logs).sum())
    return torch.exp(torch.logsumexp(torch.where(real, order * logs, -math.inf), 0) / (1 - order))


def _with_unit_diagonal(
    sets: list[Tensor], sigma: Sigmas | None, kernel: Kernel | None, options: Options
) -> tuple[AnyKernel, list[Tensor]]:
    """A kernel and sets for which each bandwidth has k(z, z) = 1."""
    bound = bind_lazily(chosen_kernel("sigma", sigma, kernel, None), sets, options, "sigma")
    profile = bound.profile
    if isinstance(kernel, Radial):
        return bound._replace(profile=Radial(partial(_over_its_diagonal, kernel))._profile()), sets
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


def _over_its_diagonal(kernel: Radial, t: Tensor) -> Tensor:
    diagonal = kernel.profile(t.new_full((1,), 1e-100))
    return kernel.profile(t) / checked(
        diagonal, diagonal > 1e-20, "a diversity score needs a profile that is positive at 0"
    )


def _subsampled(sets: list[Tensor], count: int | None, seed: Seed) -> list[Tensor]:
    if count is None:
        return sets
    check_count("subsample", count, least=1)
    source = random_source(seed)
    return [rows[:, shuffled(rows.shape[1], source)[:count].to(rows.device)] for rows in sets]


def _scaled_gram(kernel: BoundKernel, a: Tensor, b: Tensor | None, options: Options) -> tuple[Tensor, Tensor]:
    """One problem's mean kernel matrix over a scale, and the logarithm of that scale."""
    gram = matrix(kernel, a, b, options)[0]
    shift = a.new_zeros(())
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


def _without_gradient(name: str, iterate: Callable[..., float]) -> Callable[..., Tensor]:
    def score(bound: BoundKernel, *sets: Tensor) -> Tensor:
        parts = (*sets, bound.rates)
        if is_differentiated() or (torch.is_grad_enabled() and any(part.requires_grad for part in parts)):
            raise ValueError(
                f"{name} has no gradient past {math.isqrt(SPECTRUM_ENTRIES):,} rows a side; call it under "
                "torch.no_grad(), or pass subsample"
            )
        with torch.no_grad():
            finite = all(part.isfinite().all() for part in parts)
            return bound.rates.new_tensor(
                iterate(bound._replace(learned=False), *sets) if finite else math.nan
            )

    return score


def _each_score(
    score: Callable[..., Tensor],
    sets: list[Tensor],
    layout: Layout,
    sigma: Sigmas | None,
    kernel: Kernel | None,
    options: Options,
) -> Tensor:
    """`score(kernel, *sets)` of each problem, at each `sigma`. A dense spectrum needs float64 sets, as
    float32's rounding in K would add about 1e-7·√n to its sum."""
    unit_kernel, sets = _with_unit_diagonal(sets, sigma, kernel, options)
    bound = resolved(unit_kernel, sets, options)
    scores = []
    for index in range(len(bound.rates)):
        *problem, rates = (part[index : index + 1] for part in (*sets, bound.rates))
        own = bound._replace(rates=rates)
        nan_carrier = sum(0 * part.detach().sum(dtype=torch.float64) for part in (*problem, rates))
        for each in own.each_bandwidth() if kernel is None else [own]:
            scores.append(score(each, *problem) + nan_carrier)
    return layout.restore(torch.stack(scores), *score_shape(sigma, bound.bandwidths))
