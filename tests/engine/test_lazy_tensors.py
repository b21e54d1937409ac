"""Autograd passes zeros that have no storage, and views whose negation is not yet in memory."""

import pytest
import torch

import fastmmd
from bench.regimes import relative_error
from fastmmd import reference
from fastmmd.kernels import Gaussian

KERNEL = Gaussian(2.0)
RESULTS = {
    "gram": lambda a, b, **how: fastmmd.gram(a, b, kernel=KERNEL, **how),
    "mmd2": lambda a, b, **how: fastmmd.mmd2(a, b, **how),
    "per_sigma": lambda a, b, **how: fastmmd.mmd2(a, b, per_sigma=True, **how),
    "a batch": lambda a, b, **how: fastmmd.mmd2(a.view(2, -1, 3), b.view(2, -1, 3), batch_dims=1, **how),
    "cmmd": lambda a, b, **how: fastmmd.cmmd(a, b, b, **how),
    "cmmd_weights": lambda a, b, **how: fastmmd.cmmd_weights(b, **how),
    "hsic": lambda a, b, **how: fastmmd.hsic(a, b, **how),
    "kernel_matmul": lambda a, b, **how: fastmmd.kernel_matmul(a, b, a, kernel=KERNEL, **how),
}
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def negated_view(tensor):
    view = torch._neg_view(-tensor)
    assert view.is_neg() and view.is_contiguous()
    return view


@dtypes
@pytest.mark.parametrize("name", RESULTS)
def test_an_upstream_gradient_may_be_lazy(name, dtype, backend, device):
    a, b = torch.randn(2, 20, 3, dtype=dtype, device=device)
    result = RESULTS[name](a, b.requires_grad_(), backend=backend)
    upstream = torch.randn_like(result)
    plain, negated = (
        torch.autograd.grad(result, b, each, retain_graph=True) for each in (upstream, negated_view(upstream))
    )
    assert torch.equal(*plain, *negated) and plain[0].any()
    assert not torch.autograd.grad(result.sgn().sum(), b)[0].any()


@pytest.mark.parametrize("name", RESULTS)
def test_an_input_may_be_lazy(name, backend, device):
    a, b = torch.randn(2, 20, 3, device=device)
    expected = RESULTS[name](a, b, backend=backend)
    assert torch.equal(RESULTS[name](negated_view(a), negated_view(b), backend=backend), expected)


PENALISED = {
    "gram": lambda on, a, b, **how: (on.gram(a, b, kernel=KERNEL, **how) - 0.5).abs().mean(),
    "kernel_matmul": lambda on, a, b, **how: (
        (
            RESULTS["kernel_matmul"](a, b, **how)
            if on is fastmmd
            else on.gram(a, b, kernel=KERNEL) @ a.double()
        )
        .abs()
        .sum()
    ),
    "mmd2": lambda on, a, b, **how: on.mmd2(a, b, **how).abs(),
    "hsic": lambda on, a, b, **how: on.hsic(a, b, kernel=KERNEL, y_kernel=KERNEL, **how).abs(),
}


@dtypes
@pytest.mark.parametrize("name", PENALISED)
def test_the_penalty_of_an_absolute_value(name, dtype, backend, device):
    """The second derivative of `abs` is such a zero."""
    a, b = torch.randn(2, 100, 3, dtype=dtype)

    def penalty_gradient(on, a, b, **how):
        (gradient,) = torch.autograd.grad(
            PENALISED[name](on, a, b.requires_grad_(), **how), b, create_graph=True
        )
        return torch.autograd.grad(gradient.square().sum(), b)[0]

    found = penalty_gradient(fastmmd, a.to(device), b.to(device).clone(), backend=backend)
    assert relative_error(found, penalty_gradient(reference, a.double(), b.double())) <= 1e-4
