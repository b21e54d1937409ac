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


class Problem(NamedTuple):
    ours: Callable[..., Any]
    exact: Callable[..., Tensor]
    absolute: float  # the bound on each entry, beside the relative one
    relative: float = 3e-5
    gradient: bool = False  # in the second set


def _kernel(pick: random.Random, width: float, bounded: bool) -> kernels.Kernel:
    sigmas = [width * 2 ** pick.uniform(-2, 2) for _ in range(pick.randint(1, 3))]
    choices = [
        kernels.Gaussian(sigmas),
        kernels.Laplace(sigmas),
        kernels.Matern(sigmas, pick.choice([1.5, 2.5])),
    ]
    choices += [kernels.RationalQuadratic(sigmas, pick.choice([0.5, 1, 2.5]))]  # type: ignore[list-item]
    others = [
        kernels.Energy(pick.choice([0.5, 1, 2])),
        kernels.Polynomial(pick.randint(1, 3), (width * width) ** -1),
        kernels.Linear(),
    ]
    return pick.choice(choices if bounded else [*choices, *others])


def _stored(rows: Tensor, dtype: torch.dtype, pick: random.Random) -> Tensor:
    rows = rows.to(dtype)
    return pick.choice([rows, rows.T.contiguous().T, rows.repeat_interleave(2, 1)[:, ::2]])


class Drawn(NamedTuple):
    """What each function's problem is made from."""

    name: str
    a: Tensor
    b: Tensor
    kernel: kernels.Kernel
    width: float  # about the distance between rows
    size: float  # of the kernel's values, as the bounds measure it
    entry: float  # the bound on one of those values
    pick: random.Random

    @property
    def ours(self) -> Any:
        return getattr(fastmmd, self.name)


def _loss(drawn: Drawn) -> Problem:
    pick, n, m = drawn.pick, len(drawn.a), len(drawn.b)
    options: dict[str, Any] = {"kernel": drawn.kernel}
    if drawn.name == "mmd2":
        options["unbiased"] = pick.random() < 0.5
        for key, rows in (("a_weights", n), ("b_weights", m)):
            if pick.random() < 0.3:
                options[key] = torch.rand(rows) + 0.1
        ours, exact = partial(drawn.ours, **options), partial(reference.mmd2, **options)
        return Problem(ours, exact, 3e-7 * drawn.size, gradient=True)
    kind = pick.choice(["dense", "diagonal", "singular", "labels"])
    draws = pick.choice([1, 2, 3] if m >= 12 else [1])
    rows = min(n, m // draws)
    y = regimes.conditions(kind, rows)
    options |= {"ridge": pick.choice([0.01, 1.0]), "draws": draws}
    weight = reference.cmmd_weights(y, ridge=options["ridge"]).abs().sum().item()

    def call(function: Any, a: Tensor, b: Tensor, **how: Any) -> Tensor:
        return function(a[:rows], y, b[: rows * draws], **options, **how)

    bound = 3e-7 * drawn.size * weight
    return Problem(partial(call, drawn.ours), partial(call, reference.cmmd), bound, gradient=True)


def _matrix(drawn: Drawn) -> Problem:
    ours, kernel, gram = drawn.ours, drawn.kernel, partial(reference.gram, kernel=drawn.kernel)
    if drawn.name == "cmmd_weights":
        return Problem(
            lambda a, b, **how: ours(a, y_kernel=kernel, **how),
            lambda a, b: reference.cmmd_weights(a, y_kernel=kernel),
            absolute=1e-9,
            relative=1e-5,
        )
    if drawn.name == "kernel_matmul":
        v = torch.randn(len(drawn.b), 3)
        bound = drawn.entry * math.sqrt(len(v))
        return Problem(partial(ours, v=v, kernel=kernel), lambda a, b: gram(a, b) @ v.double(), bound)
    if drawn.name == "witness":
        return Problem(
            lambda a, b, **how: ours(a, b, b, kernel=kernel, **how),
            lambda a, b: gram(b, a).mean(1) - gram(b).mean(1),
            absolute=drawn.entry / 10,
        )
    return Problem(partial(ours, kernel=kernel), gram, drawn.entry, relative=0)


def _diversity(drawn: Drawn) -> Problem:
    name, ours = drawn.name, partial(drawn.ours, kernel=drawn.kernel)
    exact = partial(getattr(reference, "rke" if name == "mode_count" else name), kernel=drawn.kernel)
    if name == "rrke":
        return Problem(ours, exact, absolute=1e-5, relative=2e-7)
    return Problem(
        lambda a, b, **how: ours(a, **how),
        lambda a, b: exact(a).exp() if name == "mode_count" else exact(a),
        absolute=1e-5,
        relative=0 if name == "rke" else 1e-5,
    )


def _bandwidth(drawn: Drawn) -> Problem:
    def exact(a: Tensor, b: Tensor) -> Tensor:
        distances = torch.pdist(torch.cat([a, b]))
        return _median(distances) if drawn.name == "median_sigma" else (distances.square().mean() / 2).sqrt()

    ours = drawn.ours if drawn.name == "median_sigma" else partial(drawn.ours, count=1)
    return Problem(ours, exact, absolute=0, relative=1e-6)


def _estimate(drawn: Drawn) -> Problem:
    kernel, size, field = drawn.kernel, drawn.size, "value"
    options: dict[str, Any] = {"kernel": kernel}
    if drawn.name == "kid":
        kernel, options = kernels.Polynomial(), {}
        size = reference.gram(torch.cat([drawn.a, drawn.b]), kernel=kernel).abs().mean().item()
    elif drawn.name == "mmd_test":
        options["permutations"], field = 3, "statistic"
    exact = partial(reference.mmd2, kernel=kernel, unbiased=True)
    return Problem(lambda a, b, **how: getattr(drawn.ours(a, b, **options, **how), field), exact, 3e-7 * size)


def _paired(drawn: Drawn) -> Problem:
    name, kernel, rows = drawn.name, drawn.kernel, min(len(drawn.a), len(drawn.b))
    y_kernel = _kernel(drawn.pick, drawn.width, bounded=True)
    unbiased = name == "hsic" and drawn.pick.random() < 0.5
    both: dict[str, Any] = {"kernel": kernel, "y_kernel": y_kernel}
    gram, hsic = partial(reference.gram, kernel=kernel), partial(reference.hsic, unbiased=unbiased)

    def ours(a: Tensor, b: Tensor, **how: Any) -> Any:
        sets = (a[:rows], a[-rows:], b[:rows]) if name == "cmmd_test" else (a[:rows], b[:rows])
        if name.endswith("_test"):
            return drawn.ours(*sets, permutations=3, **both, **how).statistic
        return drawn.ours(*sets, unbiased=unbiased, **both, **how)

    def exact(a: Tensor, b: Tensor) -> Tensor:
        x, y = a[:rows], b[:rows]
        if name == "cmmd_test":
            pairs = (gram(x) + gram(y) - gram(x, y) - gram(y, x)) * reference.gram(a[-rows:], kernel=y_kernel)
            return (pairs.sum() - pairs.trace()) / (rows * (rows - 1))
        if name != "cka":
            return hsic(x, y, **both)
        norm = hsic(x, x, kernel=kernel, y_kernel=kernel) * hsic(y, y, kernel=y_kernel, y_kernel=y_kernel)
        return hsic(x, y, **both) / norm**0.5

    return Problem(ours, exact, 1e-6 * drawn.size, gradient=name == "hsic")


PROBLEMS = {
    **dict.fromkeys(("mmd2", "cmmd"), _loss),
    **dict.fromkeys(("cmmd_weights", "gram", "rbf_gram", "kernel_matmul", "witness"), _matrix),
    **dict.fromkeys(("rke", "mode_count", "rrke", "vendi"), _diversity),
    **dict.fromkeys(("median_sigma", "sigma_ladder"), _bandwidth),
    **dict.fromkeys(("mmd_estimate", "kid"), _estimate),
    **dict.fromkeys(("hsic", "cka"), _paired),
    "mmd_test": _estimate,
    **dict.fromkeys(("hsic_test", "cmmd_test"), _paired),
}
FUNCTIONS = tuple(PROBLEMS)


def _problem(name: str, a: Tensor, b: Tensor, width: float, pick: random.Random) -> Problem:
    bounded = name in ("rke", "mode_count", "rrke", "vendi", "cmmd_weights", "cka", "rbf_gram")
    kernel = _kernel(pick, width, bounded)
    pooled = reference.gram(torch.cat([a, b]), kernel=kernel)
    size = 1.0 if hasattr(kernel, "sigmas") else max(pooled.abs().mean().item(), 1e-300)
    entry = 1e-4 * size + 2e-7 * pooled.abs().max().item()  # Float32 cannot hold a large entry more exactly.
    return PROBLEMS[name](Drawn(name, a, b, kernel, width, size, entry, pick))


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
    problem = _problem(name, a.double(), b.double(), width, pick)
    # so that small sets meet every route
    avoided = ["triton-few-rows", "triton-direct", "triton-fused"][: pick.randrange(4)]
    # The gradient of a half-precision input is rounded to its type.
    differentiate = problem.gradient and dtype in (torch.float32, torch.float64)
    leaves = [rows.detach().requires_grad_(differentiate) for rows in (b, b.double())]
    with steered(without=avoided):
        found = problem.ours(a, leaves[0], backend=backend)
        truth = problem.exact(a.double(), leaves[1])
        gradients = (
            [torch.autograd.grad(*pair)[0] for pair in zip((found, truth), leaves, strict=True)]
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
