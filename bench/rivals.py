"""What people use today: the textbook formulas in well-written PyTorch, and other packages."""

import contextlib
import io
from collections.abc import Sequence

import torch
from torch import Tensor

from fastmmd import PAPER_SIGMAS


def gram(a: Tensor, b: Tensor, sigmas: Sequence[float] = PAPER_SIGMAS) -> Tensor:
    norms = a.square().sum(-1, keepdim=True) + b.square().sum(-1).unsqueeze(-2)
    distances = torch.add(norms, a @ b.mT, alpha=-2).clamp(min=0)
    first, *others = (torch.exp(distances * (-0.5 / sigma**2)) for sigma in sigmas)
    return sum(others, first)


def mmd2(a: Tensor, b: Tensor) -> Tensor:
    return gram(a, a).mean() + gram(b, b).mean() - 2 * gram(a, b).mean()


def cmmd_weights(y: Tensor, ridge: float = 0.01) -> Tensor:
    """In float64, as float32 is far off. The factor is reused, and nothing synchronises."""
    kernel = gram(y.double(), y.double(), (1.0,))
    factor = torch.linalg.cholesky_ex(
        kernel + ridge * torch.eye(y.shape[-2], dtype=kernel.dtype, device=y.device)
    )[0]
    return torch.cholesky_solve(torch.cholesky_solve(kernel, factor).mT, factor).to(y.dtype)


def cached_cmmd(x: Tensor, weights: Tensor, x_gen: Tensor) -> Tensor:
    return (weights * (gram(x, x) + gram(x_gen, x_gen) - 2 * gram(x, x_gen))).sum()


def cmmd(x: Tensor, y: Tensor, x_gen: Tensor) -> Tensor:
    return cached_cmmd(x, cmmd_weights(y), x_gen)


def rke(a: Tensor, sigma: float) -> Tensor:
    return -gram(a, a, (sigma / 2**0.5,)).mean().log()


def keops_mmd2(a: Tensor, b: Tensor) -> Tensor:
    with contextlib.redirect_stdout(io.StringIO()):  # it reports each compilation
        from pykeops.torch import LazyTensor

        def mean(left: Tensor, right: Tensor) -> Tensor:
            distances = LazyTensor(left[:, None]).sqdist(LazyTensor(right[None]))
            factors = LazyTensor(left.new_tensor([-0.5 / sigma**2 for sigma in PAPER_SIGMAS]))
            return (distances * factors).exp().sum(-1).sum(1).mean() / len(right)

        return mean(a, a) + mean(b, b) - 2 * mean(a, b)


def geomloss_mmd2(a: Tensor, b: Tensor) -> Tensor:
    from geomloss import SamplesLoss

    return 2 * torch.stack([SamplesLoss("gaussian", blur=sigma)(a, b) for sigma in PAPER_SIGMAS]).sum()


def rke_score(a: Tensor, sigma: float) -> None:
    from rke_score import RKE

    RKE(kernel_bandwidth=sigma).compute_rke_mc_frobenius_norm(a.cpu().numpy())


def hyppo_test(a: Tensor, b: Tensor, sigma: float, permutations: int) -> None:
    import warnings

    from hyppo.ksample import MMD

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the few permutations
        MMD("gaussian", gamma=0.5 / sigma**2).test(
            a.cpu().numpy(), b.cpu().numpy(), reps=permutations, auto=False, workers=1
        )


def alibi_test(a: Tensor, b: Tensor, sigma: float, permutations: int) -> None:
    import numpy as np
    from alibi_detect.cd import MMDDrift

    options = {"sigma": np.array([sigma]), "n_permutations": permutations, "device": a.device.type}
    MMDDrift(a.cpu().numpy(), backend="pytorch", **options).predict(b.cpu().numpy())
