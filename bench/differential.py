"""Every public function against the float64 reference, on drawn problems: `python -m bench.differential`."""

import argparse
import math
import random
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fastmmd
from fastmmd import kernels, reference
from fastmmd._engine.plans import steered

from . import regimes

FUNCTIONS = (
    "mmd2",
    "cmmd",
    "cmmd_weights",
    "gram",
    "rbf_gram",
    "kernel_matmul",
    "witness",
    "rke",
    "mode_count",
    "rrke",
    "vendi",
    "median_sigma",
    "sigma_ladder",
    "mmd_estimate",
    "kid",
    "hsic",
    "cka",
    "mmd_test",
    "hsic_test",
    "cmmd_test",
)


class Problem(NamedTuple):
    ours: Callable[..., Any]
    exact: Callable[..., Tensor]
    absolute: float  # the bound on each entry, beside the relative one
    relative: float = 3e-5
    gradient: bool = False  # in the second set


def _kernel(pick: random.Random, width: float, scale: float, bounded: bool) -> kernels.Kernel:
    sigmas = [width * 2 ** pick.uniform(-2, 2) for _ in range(pick.randint(1, 3))]
    choices = [
        kernels.Gaussian(sigmas),
        kernels.Laplace(sigmas),
        kernels.Matern(sigmas, pick.choice([1.5, 2.5])),
    ]
    choices += [kernels.RationalQuadratic(sigmas, pick.choice([0.5, 1, 2.5]))]  # type: ignore[list-item]
    others = [
        kernels.Energy(pick.choice([0.5, 1, 2])),
        kernels.Polynomial(pick.randint(1, 3), (width * scale) ** -1),
        kernels.Linear(),
    ]
    return pick.choice(choices if bounded else [*choices, *others])


def _stored(rows: Tensor, dtype: torch.dtype, pick: random.Random) -> Tensor:
    rows = rows.to(dtype)
    return pick.choice([rows, rows.T.contiguous().T, rows.repeat_interleave(2, 1)[:, ::2]])


def _problem(name: str, a: Tensor, b: Tensor, width: float, scale: float, pick: random.Random) -> Problem:
    bounded = name in ("rke", "mode_count", "rrke", "vendi", "cmmd_weights", "cka", "rbf_gram")
    kernel = _kernel(pick, width, scale, bounded)
    n = len(a)
    m = len(b)
    pooled = reference.gram(torch.cat([a, b]), kernel=kernel)
    size = 1.0 if hasattr(kernel, "sigmas") else max(pooled.abs().mean().item(), 1e-300)
    ours = getattr(fastmmd, name)
    gram = partial(reference.gram, kernel=kernel)
    options = dict[str, Any](kernel=kernel)
    entry = 1e-4 * size + 2e-7 * pooled.abs().max().item()  # Float32 cannot hold a large entry more exactly.
    if name == "mmd2":
        options["unbiased"] = pick.random() < 0.5
        options |= {
            key: torch.rand(rows) + 0.1
            for key, rows in (("a_weights", n), ("b_weights", m))
            if pick.random() < 0.3
        }
        return Problem(
            partial(ours, **options), partial(reference.mmd2, **options), 3e-7 * size, gradient=True
        )
    if name == "cmmd":
        kind = pick.choice(["dense", "diagonal", "singular", "labels"])
        draws = pick.choice([1, 2, 3] if m >= 12 else [1])
        rows = min(n, m // draws)
        y = regimes.conditions(kind, rows)
        options = options | {"ridge": pick.choice([0.01, 1.0]), "draws": draws}
        weight = reference.cmmd_weights(y, ridge=options["ridge"]).abs().sum().item()
        each = [
            lambda a, b, f=f, **how: f(a[:rows], y, b[: rows * draws], **options, **how)
            for f in (ours, reference.cmmd)
        ]
        return Problem(each[0], each[1], 3e-7 * size * weight, gradient=True)
    if name == "cmmd_weights":
        return Problem(
            lambda a, b, **how: ours(a, y_kernel=kernel, **how),
            lambda a, b: reference.cmmd_weights(a, y_kernel=kernel),
            1e-9,
            1e-5,
        )
    if name in ("gram", "rbf_gram"):
        return Problem(partial(ours, kernel=kernel), gram, entry, 0)
    if name == "kernel_matmul":
        v = torch.randn(m, 3)
        return Problem(
            partial(ours, v=v, kernel=kernel), lambda a, b: gram(a, b) @ v.double(), entry * math.sqrt(m)
        )
    if name == "witness":
        return Problem(
            lambda a, b, **how: ours(a, b, b, kernel=kernel, **how),
            lambda a, b: gram(b, a).mean(1) - gram(b).mean(1),
            entry / 10,
        )
    if name in ("rke", "mode_count", "vendi"):
        exact = (
            (lambda a, **o: reference.rke(a, **o).exp()) if name == "mode_count" else getattr(reference, name)
        )
        return Problem(
            lambda a, b, **how: ours(a, **options, **how),
            lambda a, b: exact(a, **options),
            1e-5,
            0 if name == "rke" else 1e-5,
        )
    if name == "rrke":
        return Problem(partial(ours, **options), partial(reference.rrke, **options), 1e-5, 2e-7)
    if name == "median_sigma":
        return Problem(ours, lambda a, b: _median(torch.pdist(torch.cat([a, b]))), 0, 1e-6)
    if name == "sigma_ladder":
        return Problem(
            partial(ours, count=1),
            lambda a, b: (torch.pdist(torch.cat([a, b])).square().mean() / 2).sqrt(),
            0,
            1e-6,
        )
    if name in ("mmd_estimate", "kid", "mmd_test"):
        kernel, options = (kernels.Polynomial(), {}) if name == "kid" else (kernel, options)
        size = reference.gram(torch.cat([a, b]), kernel=kernel).abs().mean().item() if name == "kid" else size
        options, field = (
            (options | {"permutations": 3}, "statistic") if name == "mmd_test" else (options, "value")
        )
        exact = partial(reference.mmd2, kernel=kernel, unbiased=True)
        return Problem(lambda a, b, **how: getattr(ours(a, b, **options, **how), field), exact, 3e-7 * size)
    rows = min(n, m)
    y_kernel = _kernel(pick, width, scale, True)
    options["y_kernel"] = y_kernel
    if name == "cmmd_test":

        def statistic(a: Tensor, b: Tensor) -> Tensor:
            x, g = a[:rows], b[:rows]
            pairs = (gram(x) + gram(g) - gram(x, g) - gram(g, x)) * reference.gram(a[-rows:], kernel=y_kernel)
            return (pairs.sum() - pairs.trace()) / (rows * (rows - 1))

        return Problem(
            lambda a, b, **how: (
                ours(a[:rows], a[-rows:], b[:rows], permutations=3, **options, **how).statistic
            ),
            statistic,
            1e-6 * size,
        )
    if name == "hsic_test":
        return Problem(
            lambda a, b, **how: ours(a[:rows], b[:rows], permutations=3, **options, **how).statistic,
            lambda a, b: reference.hsic(a[:rows], b[:rows], **options),
            1e-6 * size,
        )
    unbiased = name == "hsic" and pick.random() < 0.5

    def criterion(a: Tensor, b: Tensor) -> Tensor:
        x = a[:rows]
        y = b[:rows]
        hsic = partial(reference.hsic, unbiased=unbiased)
        norm = (
            hsic(x, x, kernel=kernel, y_kernel=kernel) * hsic(y, y, kernel=y_kernel, y_kernel=y_kernel)
            if name == "cka"
            else 1
        )
        return hsic(x, y, **options) / norm**0.5

    return Problem(
        lambda a, b, **how: ours(a[:rows], b[:rows], unbiased=unbiased, **options, **how),
        criterion,
        1e-6 * size,
        gradient=name == "hsic",
    )


def _median(distances: Tensor) -> Tensor:
    return distances.quantile(0.5) if distances.quantile(0.5) > 0 else distances[distances > 0].quantile(0.5)


def trial(seed: int, backend: str, most_rows: int = 400) -> tuple[str, float]:
    """What was drawn, and its worst error as a share of the bound."""
    pick = random.Random(seed)
    name = FUNCTIONS[seed % len(FUNCTIONS)]
    torch.manual_seed(seed)
    n, m = (pick.randint(4, pick.choice([12, 70, most_rows])) for _ in range(2))
    regime, features = pick.choice(regimes.REGIMES), pick.choice([2, 3, 7, 16, 33, 130, 300])
    a, b, _ = regimes.make(regime, n, m, features, seed)
    dtype = pick.choice(
        [torch.float32] * 4
        + [torch.float64]
        + ([torch.float16, torch.bfloat16] if regime in ("plain", "pixels") else [])
    )
    scale = 2.0 ** pick.choice(([0, 0, -12, 9] if dtype != torch.float16 else []) + [0])
    scale = 1.0 if name == "kid" or regime == "outlier" else scale
    a, b = (_stored(rows * scale, dtype, pick) for rows in (a, b))
    width = scale * a.shape[1] ** 0.5 * (50 if regime == "pixels" else 1)
    problem = _problem(name, a.double(), b.double(), width, width, pick)
    # so that small sets meet every route
    avoided = ["triton-few-rows", "triton-direct", "triton-fused"][: pick.randrange(4)]
    # The gradient of a half-precision input is rounded to its type.
    differentiate = problem.gradient and dtype in (torch.float32, torch.float64)
    leaves = [rows.detach().requires_grad_(differentiate) for rows in (b, b.double())]
    with steered(without=avoided):
        found = problem.ours(a, leaves[0], backend=backend)
        truth = problem.exact(a.double(), leaves[1])
        gradients = (
            [torch.autograd.grad(*pair)[0] for pair in zip((found, truth), leaves, strict=True)] * 1
            if differentiate
            else []
        )
    found = found.detach() if isinstance(found, Tensor) else torch.tensor(found, dtype=torch.float64)
    allowed = problem.absolute + problem.relative * truth.detach().abs().max()
    errors = torch.where(found == truth.detach().to(found.dtype), 0, (found - truth.detach()).abs() / allowed)
    shares = [errors.nan_to_num(math.inf).max().item()]
    if gradients and gradients[1].norm() > 0:
        shares.append(regimes.relative_error(*gradients) / (1e-3 if regime == "close" else 1e-4))
    return f"{name}, {regime}, {n} and {m} × {a.shape[1]}, {dtype}, scale {scale:g}, seed {seed}", max(shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", nargs="?", default="torch")
    parser.add_argument("--trials", type=int, default=4000)
    parser.add_argument("--first", type=int, default=0, help="seed")
    args = parser.parse_args()
    worst = dict.fromkeys(FUNCTIONS, 0.0)
    missed = Counter[str]()
    warnings.simplefilter("ignore")
    for seed in range(args.first, args.first + args.trials):
        drawn, share = trial(seed, args.backend)
        name = drawn.partition(",")[0]
        worst[name] = max(worst[name], share)
        if not share <= 1:
            missed[name] += 1
            print(f"{share:.3g} times the bound: {drawn}", flush=True)
    print(", ".join(f"{name} {share:.2g}" for name, share in worst.items()))
    print(f"{missed.total()} of {args.trials} trials missed their bound")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
