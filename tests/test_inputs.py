"""What the door accepts, and how it refuses the rest."""

import math

import numpy as np
import processes
import pytest
import torch

import fastmmd
from fastmmd import reference
from fastmmd.kernels import Energy, Linear, Matern, Polynomial


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.numpy(),
        lambda x: x.numpy().astype(">f4"),
        lambda x: x.numpy()[::-1].copy()[::-1],
        lambda x: np.broadcast_to(x.numpy(), x.shape),
        lambda x: x.numpy().astype(np.uint16),
        lambda x: x.half(),
        lambda x: x.bfloat16(),
        lambda x: x.to(torch.uint8),
        lambda x: x.long() + 2**40,
        lambda x: x.T.contiguous().T,
        lambda x: x.view(-1, 2, 3, 2).contiguous(memory_format=torch.channels_last),
        lambda x: x.tolist(),
    ],
)
def test_forms_of_the_same_numbers(convert):
    a, b = torch.randint(200, (9, 12)).float(), torch.randint(200, (7, 12)).float()
    value = fastmmd.mmd2(convert(a), convert(b), sigmas=200)
    assert value.dtype == torch.float32
    assert value.item() == pytest.approx(reference.mmd2(a, b, sigmas=200).item(), rel=1e-6)


@pytest.mark.parametrize(("rows", "features"), [(6, 3), (50, 300), (257, 9)])
def test_batch_axes_index_independent_problems(rows, features, backend, device):
    x, x_gen = torch.randn(2, 2, 1, rows, features, device=device)
    y = torch.randn(2, 1, rows, 2, device=device)
    functions = [
        lambda x, y, x_gen, **how: fastmmd.cmmd(x, y, x_gen, **how),
        lambda x, y, x_gen, **how: fastmmd.mmd2(x, x_gen, sigmas="median", per_sigma=True, **how),
        lambda x, y, x_gen, **how: fastmmd.rbf_gram(x, x_gen, **how),
        lambda x, y, x_gen, **how: fastmmd.vendi(x_gen, sigma=[2, 20], order=2, **how),
    ]
    x_gen.requires_grad_()
    for function in functions:
        together = function(x, y, x_gen, batch_dims=2, backend=backend)
        apart = torch.stack([function(x[i, 0], y[i, 0], x_gen[i, 0], backend="torch") for i in range(2)])[
            :, None
        ]
        torch.testing.assert_close(together, apart, rtol=1e-4, atol=1e-4)
        found, expected = (torch.autograd.grad(value.sum(), x_gen)[0] for value in (together, apart))
        assert (found - expected).norm() <= 2e-4 * expected.norm()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("shape", [(5, 2), (50, 300), (130, 12), (130, 2)])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_non_finite_data_give_nan(shape, bad, backend, device):
    a, b = torch.randn(2, *shape, device=device)
    broken = a.clone()
    broken[1, 1] = bad
    assert fastmmd.mmd2(b, broken, unbiased=True, backend=backend).isnan()
    assert fastmmd.rke(broken, sigma=1, backend=backend).isnan()
    assert fastmmd.cmmd(a, None, broken, weights=torch.eye(len(a), device=device), backend=backend).isnan()
    if len(a) < 10:
        assert fastmmd.cmmd(a, broken, b, backend=backend).isnan()
        assert fastmmd.rrke(a, broken, sigma=1, backend=backend).isnan()


X, HUGE = torch.zeros(4, 3), torch.zeros(1, 1).expand(40_000, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fastmmd.mmd2(X, torch.zeros(4, 2)), "b has 2 features .* a has 3"),
        (lambda: fastmmd.mmd2(X, X[:0]), "b is empty"),
        (lambda: fastmmd.mmd2(X, None), "b must be a tensor"),
        (lambda: fastmmd.mmd2("x", X), "a must be a tensor"),
        (lambda: fastmmd.mmd2(X.cfloat(), X), "real numbers"),
        (lambda: fastmmd.mmd2(X, X.to("meta")), "b is on device meta"),
        (lambda: fastmmd.mmd2(X, X, batch_dims=2), "sample axis"),
        (lambda: fastmmd.mmd2(X, X[:3], batch_dims=1), "batch shape"),
        (lambda: fastmmd.mmd2(X, X, sigmas=[]), "sigmas is empty"),
        (lambda: fastmmd.mmd2(X, X, sigmas="mean"), "'median' or 'ladder'"),
        (lambda: fastmmd.mmd2(X, X, backend="cuda"), "backend must be"),
        (lambda: fastmmd.mmd2(X, X, precision="half"), "precision must be"),
        (lambda: fastmmd.mmd2(X, X, a_weights=torch.ones(3)), r"a_weights has shape \(3,\)"),
        (lambda: fastmmd.mmd2(X, X, b_weights=[1, -1, 1, 1]), "b_weights must be non-negative"),
        (lambda: fastmmd.mmd2(X, X, b_weights=torch.zeros(4).requires_grad_()), "positive sum"),
        (
            lambda: fastmmd.mmd2(X, X, a_weights=torch.eye(4)[0].requires_grad_(), unbiased=True),
            "two positive a_weights",
        ),
        (lambda: fastmmd.cmmd(X, X[:3], X), "y has shape"),
        (lambda: fastmmd.cmmd(X, X, X[:3]), "x has 4 rows but x_gen has 3"),
        (lambda: fastmmd.cmmd(X, None, X), "y must be a tensor"),
        (lambda: fastmmd.cmmd(X, X, X, ridge=0), "ridge must be positive"),
        (lambda: fastmmd.cmmd(X, X, X, y_sigmas=-1), "y_sigmas must be positive"),
        (lambda: fastmmd.cmmd(X, X, X, weights=torch.eye(3)), "weights has shape"),
        (lambda: fastmmd.cmmd(X, X, X, X, weights=torch.eye(4)), "y_gen must be None"),
        (lambda: fastmmd.cmmd(X, [0, 1, 0, 1], X, [0.0, 1, 0, 1]), "both must be class labels"),
        (lambda: fastmmd.cmmd_weights(HUGE), "limit of 8,192"),
        (lambda: fastmmd.rbf_gram(HUGE), "past the limit"),
        (lambda: fastmmd.vendi(X, sigma=1, order=-1), "order must be positive"),
        (lambda: fastmmd.mmd2(X, X, sigmas=1, kernel=Energy()), "sigmas and kernel were both given"),
        (lambda: fastmmd.cmmd(X, X, X, y_sigmas=1, y_kernel=Linear()), "y_sigmas and y_kernel"),
        (lambda: fastmmd.mmd2(X, X, kernel="energy"), "object from fastmmd.kernels"),
        (lambda: fastmmd.cmmd(X, X, X, y_kernel=Energy()), "positive definite"),
        (lambda: fastmmd.rke(X), "give sigma"),
        (lambda: fastmmd.vendi(X, kernel=Energy()), "no diversity score"),
        (lambda: fastmmd.rke(X, kernel=Linear()), "length is not zero"),
        (lambda: fastmmd.kernel_matmul(X, X, X[:3], kernel=Linear()), r"v has shape \(3, 3\)"),
        (lambda: Energy(2.5), "power must be at most 2"),
        (lambda: Matern(1, nu=1), "nu must be"),
        (lambda: Matern([1, 0]), "sigmas must be positive"),
        (lambda: Polynomial(1.5), "degree must be an integer"),
        (lambda: Polynomial(coef0=-1), "coef0"),
        (lambda: fastmmd.mmd_test(X, X + math.nan, sigmas=1), "b holds NaN"),
        (lambda: fastmmd.mmd_test(X, X, permutations=0), "permutations must be at least 1"),
        (lambda: fastmmd.MMDLoss(sigma=1), "no option 'sigma'"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_failed_factorisation(backend, device):
    y = torch.zeros(8, 1, device=device)
    if device == "cuda" or backend == "triton":
        assert fastmmd.cmmd_weights(y, ridge=1e-30, backend=backend).isnan().all()
    else:
        with pytest.raises(ValueError, match="ridge=1e-30"):
            fastmmd.cmmd_weights(y, ridge=1e-30, backend=backend)


def test_subsampling_is_seeded():
    a, b = torch.randn(2, 20_000, 2)
    first, again, other = (fastmmd.rrke(a, b, sigma=1, subsample=50, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_median_of_a_large_periodic_set_is_close_and_repeatable():
    rows = torch.randn(3 * 4096, 2) + 10 * (torch.arange(3 * 4096) % 3)[:, None]
    median = fastmmd.median_sigma(rows.requires_grad_())
    assert not median.requires_grad
    assert median == fastmmd.median_sigma(rows)
    assert median.item() == pytest.approx(torch.pdist(rows[:3000]).median().item(), rel=0.01)


def test_modules_hold_their_options(device):
    a, b, y = torch.randn(3, 8, 2, device=device)
    loss = fastmmd.MMDLoss(sigmas=torch.nn.Parameter(torch.tensor([1.0, 2.0])), unbiased=True).to(device)
    loss(a, b).backward()
    assert loss(a, b) == fastmmd.mmd2(a, b, sigmas=(1, 2), unbiased=True)
    assert next(loss.parameters()).grad.abs().sum() > 0
    conditional = fastmmd.CMMDLoss(sigmas=torch.tensor(2.0), ridge=0.1).to(device)
    expected = fastmmd.cmmd(a, y, b, sigmas=2, ridge=0.1)
    assert conditional(a, y, b) == expected
    torch.testing.assert_close(conditional(a, None, b, weights=fastmmd.cmmd_weights(y, ridge=0.1)), expected)


def test_a_module_learns_and_moves_the_widths_in_its_kernel():
    a, b = torch.randn(2, 8, 2)
    loss = fastmmd.MMDLoss(kernel=Matern(torch.nn.Parameter(torch.tensor(2.0))))
    loss(a, b).backward()
    assert next(loss.parameters()).grad != 0
    assert loss(a, b, sigmas=3) == fastmmd.mmd2(a, b, sigmas=3)
    fixed = fastmmd.MMDLoss(kernel=Matern(torch.tensor(1.001))).half()
    assert fixed(a, b) == fastmmd.mmd2(a, b, kernel=Matern(torch.tensor(1.001)))
    assert fixed.to("meta")(a.to("meta"), b.to("meta")).is_meta


def test_import_is_light_and_works_without_triton():
    script = """
import os, sys, torch
sys.modules["triton"] = None
def state():
    settings = torch.get_num_threads(), torch.get_float32_matmul_precision()
    return dict(os.environ), settings, torch.get_rng_state().tolist()
before = state()
import fastmmd
assert state() == before
assert not {"transformers", "torchvision", "torchmetrics", "sklearn", "PIL"} & set(sys.modules)
print(round(fastmmd.mmd2([0., 1.], [2., 4.], sigmas=1).item(), 6))
try:
    fastmmd.mmd2([0.], [1.], backend="triton")
except ImportError as error:
    print(error)
"""
    value, refusal = processes.python("-c", script)[0].splitlines()
    assert value == "0.994278"
    assert "needs the triton package" in refusal
