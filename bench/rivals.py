"""What people use today: the textbook formulas in well-written PyTorch, and other packages."""

import contextlib
import io
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastmmd import PAPER_SIGMAS

# Subnormal numbers are slow on Intel processors, so a careful user keeps clear of them.
LEAST_EXPONENT = -50.0
Gram = Callable[[Tensor, Tensor], Tensor]


def squared_distances(a: Tensor, b: Tensor, least: float = 0) -> Tensor:
    norms = a.square().sum(-1, keepdim=True) + b.square().sum(-1).unsqueeze(-2)
    return (norms - 2 * (a @ b.mT)).clamp(min=least)  # torch.compile 2.14 drops the factor of `add(alpha=-2)`


def gaussians(distances: Tensor, sigmas: Sequence[float] = PAPER_SIGMAS) -> Tensor:
    # Only narrow bandwidths can reach the subnormal range on these data, so only they pay for the clamp.
    exponents = ((distances * (-0.5 / sigma**2), sigma < 16) for sigma in sigmas)
    first, *others = ((x.clamp(min=LEAST_EXPONENT) if narrow else x).exp() for x, narrow in exponents)
    return sum(others, first)


def gram(a: Tensor, b: Tensor, sigmas: Sequence[float] = PAPER_SIGMAS) -> Tensor:
    return gaussians(squared_distances(a, b), sigmas)


def energy_gram(a: Tensor, b: Tensor) -> Tensor:
    return -squared_distances(a, b, 1e-12).sqrt()


def mmd2(a: Tensor, b: Tensor, kernel: Gram = gram) -> Tensor:
    return kernel(a, a).mean() + kernel(b, b).mean() - 2 * kernel(a, b).mean()


def unbiased_mmd2(a: Tensor, b: Tensor, kernel: Gram) -> Tensor:
    def within(matrix: Tensor) -> Tensor:
        return (matrix.sum() - matrix.diagonal().sum()) / (len(matrix) * (len(matrix) - 1))

    return within(kernel(a, a)) + within(kernel(b, b)) - 2 * kernel(a, b).mean()


def cmmd_weights(y: Tensor, ridge: float = 0.01) -> Tensor:
    """In float64, as float32 is far off. The factor is reused, and nothing synchronises."""
    kernel = gram(y.double(), y.double(), (1.0,))
    factor = torch.linalg.cholesky_ex(
        kernel + ridge * torch.eye(y.shape[-2], dtype=kernel.dtype, device=y.device)
    )[0]
    return torch.cholesky_solve(torch.cholesky_solve(kernel, factor).mT, factor).to(y.dtype)


def without_subnormals(weights: Tensor) -> Tensor:
    return weights.masked_fill(weights.abs() < 1e-12, 0)


def paired_cmmd(x: Tensor, weights: Tensor, x_gen: Tensor) -> Tensor:
    """For a user who knows that W is diagonal."""
    return 2 * weights.diagonal() @ (len(PAPER_SIGMAS) - gaussians((x - x_gen).square().sum(1)))


def cached_cmmd(x: Tensor, weights: Tensor, x_gen: Tensor) -> Tensor:
    return (weights * (gram(x, x) + gram(x_gen, x_gen) - 2 * gram(x, x_gen))).sum()


def cmmd(x: Tensor, y: Tensor, x_gen: Tensor) -> Tensor:
    return cached_cmmd(x, without_subnormals(cmmd_weights(y)), x_gen)


def rke(a: Tensor, sigma: float) -> Tensor:
    return -gram(a, a, (sigma / 2**0.5,)).mean().log()


def keops_mmd2(a: Tensor, b: Tensor, kernel: str) -> Tensor:
    with contextlib.redirect_stdout(io.StringIO()):  # it reports each compilation
        from pykeops.torch import LazyTensor

        def mean(left: Tensor, right: Tensor) -> Tensor:
            x, y = LazyTensor(left[:, None]), LazyTensor(right[None])
            if kernel == "gaussians":
                factors = LazyTensor(left.new_tensor([-0.5 / sigma**2 for sigma in PAPER_SIGMAS]))
                values = (x.sqdist(y) * factors).exp().sum(-1)
            else:
                values = -x.sqdist(y).sqrt()
            return values.sum(1).mean() / len(right)

        return mean(a, a) + mean(b, b) - 2 * mean(a, b)


def geomloss_mmd2(a: Tensor, b: Tensor, kernel: str) -> Tensor:
    from geomloss import SamplesLoss

    name, blurs = ("gaussian", PAPER_SIGMAS) if kernel == "gaussians" else (kernel, (1.0,))
    return 2 * torch.stack([SamplesLoss(name, blur=blur)(a, b) for blur in blurs]).sum()


def torchmetrics_kid(a: Tensor, b: Tensor) -> Tensor:
    from torchmetrics.image.kid import poly_mmd

    return poly_mmd(a, b)


def rke_score(a: Tensor, sigma: float) -> None:
    from rke_score import RKE

    RKE(kernel_bandwidth=sigma).compute_rke_mc_frobenius_norm(a.cpu().numpy())


def hyppo_test(a: Tensor, b: Tensor, sigma: float, permutations: int) -> None:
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


def torch_fidelity_kid(a: Tensor, b: Tensor) -> Tensor:
    from torch_fidelity.metric_kid import kernel_mmd

    return torch.tensor(kernel_mmd(a.cpu().numpy(), b.cpu().numpy(), kid_kernel="poly"))


def prdc_scores(real: Tensor, generated: Tensor) -> Tensor:
    from prdc import compute_prdc

    with contextlib.redirect_stdout(io.StringIO()):
        scores = compute_prdc(real.cpu().numpy(), generated.cpu().numpy(), nearest_k=5)
    return torch.tensor([scores["precision"], scores["recall"]])


def torch_fidelity_scores(real: Tensor, generated: Tensor) -> Tensor:
    from torch_fidelity.metric_prc import prc_features_to_metric

    scores = prc_features_to_metric(generated, real, prc_neighborhood=5, verbose=False)
    return torch.tensor([scores["precision"], scores["recall"]])


def witness(a: Tensor, b: Tensor, sigma: float) -> Tensor:
    return gram(a, a, (sigma,)).mean(1) - gram(a, b, (sigma,)).mean(1)


def ckatorch_cka(x: Tensor, y: Tensor) -> Tensor:
    from ckatorch.core import cka_base

    return cka_base(x, y)


def hyppo_hsic(x: Tensor, y: Tensor, sigma: float, permutations: int) -> None:
    from hyppo.independence import Hsic

    test = Hsic("gaussian", bias=True, gamma=0.5 / sigma**2)
    arrays = (x.double().cpu().numpy(), y.double().cpu().numpy())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the few permutations
        test.test(*arrays, reps=permutations, auto=False, workers=1) if permutations else test.statistic(
            *arrays
        )


def cmmd_test(x: Tensor, y: Tensor, x_gen: Tensor, sigma: float) -> Tensor:
    """No package has this test, so the rival is its dense formula, with all permutations in one product."""
    across = gram(x, x_gen, (sigma,))
    pairs = (gram(x, x, (sigma,)) + gram(x_gen, x_gen, (sigma,)) - across - across.T) * gram(y, y, (1.0,))
    signs = torch.randint(2, (len(x), 1000), device=x.device).mul(2.0).sub(1)
    signs[:, 0] = 1
    forms = (pairs @ signs * signs).sum(0) - pairs.diagonal().sum()
    return forms[0] / (len(x) * (len(x) - 1)) + 0 * (forms >= forms[0]).sum()
