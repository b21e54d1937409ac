"""Kernel entropies: how many modes a set has, and how many two sets share."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from . import _ops
from ._bandwidths import Sigmas, score_shape, to_gammas
from ._inputs import (
    Array,
    Layout,
    Options,
    as_tensor,
    check_count,
    check_options,
    check_positive,
    constant_rows,
    sample_sets,
)
from ._spectra import nuclear_norm

SPECTRUM_ENTRIES = 1 << 28


def rke(
    a: Array, *, sigma: Sigmas, batch_dims: int = 0, backend: str = "auto", precision: str = "float32"
) -> Tensor:
    """Rényi kernel entropy of order 2, −log mean(k²): exact, differentiable, in linear memory.

    A sequence of bandwidths gives one score for each, from one pass over the pairs.
    """
    mean_square, layout, shape = _mean_square(a, sigma, batch_dims, check_options(backend, precision))
    return layout.restore(mean_square.reciprocal().log(), *shape)


def mode_count(
    a: Array, *, sigma: Sigmas, batch_dims: int = 0, backend: str = "auto", precision: str = "float32"
) -> Tensor:
    """exp(`rke`): the number of equally likely, well-separated modes that would have this entropy."""
    mean_square, layout, shape = _mean_square(a, sigma, batch_dims, check_options(backend, precision))
    return layout.restore(mean_square.reciprocal(), *shape)


def rrke(
    a: Array,
    b: Array,
    *,
    sigma: Sigmas,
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
    sets, layout = sample_sets(batch_dims, a=a, b=as_tensor("b", b))

    def score(distances: Tensor, gamma: Tensor) -> Tensor:
        nearest = distances.detach().min()  # Factored out, so that far-apart sets do not underflow.
        norm = nuclear_norm(_kernel(distances - nearest, gamma))
        return 2 * gamma * nearest - 2 * norm.log() + math.log(distances.numel())

    return _spectral_scores("rrke", score, _subsampled(sets, subsample, seed), layout, sigma, options)


def vendi(
    a: Array,
    *,
    sigma: Sigmas,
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
        rows = sets[0].unflatten(0, (*layout.batch_shape, 1)).squeeze(-3)
        count = mode_count(rows, sigma=sigma, batch_dims=batch_dims, backend=backend, precision=precision)
        return count.to(layout.device, layout.dtype)

    def score(distances: Tensor, gamma: Tensor) -> Tensor:
        shares = torch.linalg.eigvalsh(_kernel(distances, gamma)) / len(distances)
        # Rounding turns zero eigenvalues into noise, which a low order would count as modes.
        shares = shares[shares > shares[-1] * 8 * math.sqrt(len(shares)) * torch.finfo(shares.dtype).eps]
        if order == math.inf:
            return 1 / shares[-1]
        if order == 1:
            return torch.exp(-(shares * shares.log()).sum())
        return torch.exp(torch.logsumexp(order * shares.log(), 0) / (1 - order))

    return _spectral_scores("vendi", score, sets, layout, sigma, options)


def _mean_square(
    a: Array, sigma: Sigmas, batch_dims: int, options: Options
) -> tuple[Tensor, Layout, tuple[int, ...]]:
    sets, layout = sample_sets(batch_dims, a=a)
    gammas = to_gammas("sigma", sigma, sets, options)
    scales = constant_rows((1 / sets[0].shape[1] ** 2, 0.0, 0.0), sets[0])
    # k² is the kernel at σ/√2.
    return (
        _ops.pair_sum(sets[0], None, 2 * gammas, scales, options, per_sigma=True),
        layout,
        score_shape(sigma, gammas),
    )


def _subsampled(sets: list[Tensor], count: int | None, seed: int) -> list[Tensor]:
    if count is None:
        return sets
    check_count("subsample", count, least=1)
    generator = torch.Generator().manual_seed(seed)
    return [
        rows[:, torch.randperm(rows.shape[1], generator=generator)[:count].to(rows.device)] for rows in sets
    ]


def _kernel(distances: Tensor, gamma: Tensor) -> Tensor:
    # Entries under e⁻⁸⁰ change no digit, and their products would be subnormal, which is slow.
    return torch.threshold_(distances * -gamma, -80.0, -math.inf).exp_()


def _spectral_scores(
    name: str,
    score: Callable[[Tensor, Tensor], Tensor],
    sets: list[Tensor],
    layout: Layout,
    sigma: Sigmas,
    options: Options,
) -> Tensor:
    n, m = sets[0].shape[1], sets[-1].shape[1]
    if n * m > SPECTRUM_ENTRIES:
        raise ValueError(
            f"{name} needs the spectrum of a dense {n:,} × {m:,} matrix, "
            f"past the limit of {SPECTRUM_ENTRIES:,} entries (16,384 × 16,384); "
            "pass subsample=16384 or fewer, and a seed, to score a random subset"
        )
    gammas = to_gammas("sigma", sigma, sets, options)
    scores = []
    for problem, problem_gammas in enumerate(gammas):
        # Float32 rounding in K would add about 1e-7·√n to the spectrum's sum.
        a, *b = (rows[problem : problem + 1].double() for rows in sets)
        distances = _ops.squared_distances(a, b[0] if b else None, options)[0]
        finite = all(rows.isfinite().all() for rows in (a, *b, problem_gammas))
        scores += [score(distances, gamma) if finite else gamma * math.nan for gamma in problem_gammas]
    return layout.restore(torch.stack(scores), *score_shape(sigma, gammas))
