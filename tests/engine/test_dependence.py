"""`hsic` and `cka` keep the other losses' bounds, on every route and however they are differentiated."""

from functools import partial

import pytest
import torch
from torch.func import grad, jvp, vmap

import fastmmd
from bench import regimes
from bench.regimes import relative_error, value_and_gradients
from fastmmd import reference
from fastmmd._engine import dependence
from fastmmd.kernels import Energy, Gaussian, Laplace, Linear, Polynomial

pytestmark = [
    pytest.mark.usefixtures("poisoned_memory"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def exact_cka(x, y, kernel, y_kernel=None, unbiased=False):
    hsic, y_kernel = partial(reference.hsic, unbiased=unbiased), y_kernel or kernel
    norms = hsic(x, x, kernel=kernel, y_kernel=kernel) * hsic(y, y, kernel=y_kernel, y_kernel=y_kernel)
    return hsic(x, y, kernel=kernel, y_kernel=y_kernel) / norms.sqrt()


def at_median(rows):
    return Gaussian(torch.pdist(rows.double()).quantile(0.5).item())


def assert_same(ours, exact, x, y, device):
    value, gradients = value_and_gradients(ours, x.to(device), y.to(device))
    truth, true_gradients = value_and_gradients(exact, x.double(), y.double())
    assert value.item() == pytest.approx(truth.item(), rel=3e-5)
    assert max(map(relative_error, gradients, true_gradients)) <= 1e-4


@pytest.mark.parametrize("normalised", [False, True], ids=["hsic", "cka"])
@pytest.mark.parametrize("regime", regimes.REGIMES)
def test_hard_regimes(regime, normalised, backend, device):
    """The shapes and the kernels take turns."""
    turn = regimes.REGIMES.index(regime) + 4 * normalised
    rows, features = ((45, 200), (150, 19), (150, 3))[turn % 3]
    x, y, _ = regimes.make(regime, rows, rows, features)
    options = {
        "kernel": (at_median(x), Energy(), Laplace(at_median(x).sigmas))[turn // 3 % 3],
        "y_kernel": at_median(y),
        "unbiased": turn % 2 == 1,
    }
    ours, exact = (fastmmd.cka, exact_cka) if normalised else (fastmmd.hsic, reference.hsic)
    assert_same(partial(ours, **options, backend=backend), partial(exact, **options), x, y, device)


@pytest.mark.parametrize("features", [3, 20, 130])
def test_far_clusters_under_their_median(features, backend, device):
    x, y, _ = regimes.make("clusters", 140, 140, features)
    exact = partial(reference.hsic, kernel=at_median(x), y_kernel=at_median(y))
    assert_same(partial(fastmmd.hsic, backend=backend), exact, x, y, device)


WAYS = {
    "backward": lambda loss, y: value_and_gradients(loss, y)[1][0],
    "torch.func": lambda loss, y: grad(loss)(y),
    "create_graph": lambda loss, y: torch.autograd.grad(
        loss(y := y.clone().requires_grad_()), y, create_graph=True
    )[0],
}


@pytest.mark.parametrize("way", WAYS)
def test_an_alignment_near_one(way, backend, device):
    x, noise = torch.randn(2, 300, 20)
    y = x + 1e-4 * noise
    # The gradient is then a difference that the bandwidths' own rounding would change, so both get the same.
    kernels = {"kernel": at_median(x), "y_kernel": at_median(y)}
    found = WAYS[way](partial(fastmmd.cka, x.to(device), **kernels, backend=backend), y.to(device))
    expected = WAYS["backward"](partial(exact_cka, x.double(), **kernels), y.double())
    assert relative_error(found, expected) <= 1e-4
    by_rule = WAYS[way](partial(fastmmd.cka, x.to(device), sigmas="median", backend=backend), y.to(device))
    assert relative_error(by_rule, expected) <= 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("kernel", [Polynomial(), Linear()], ids=str)
def test_centring_an_offset_kernel_of_the_dot_product(kernel, dtype, backend, device):
    x = torch.randn(200, 8)
    x, y = (x + 1e4).to(dtype), (x + torch.randn(200, 8) + 1e4).to(dtype)
    shift = 1e4 * (kernel == Linear())  # which that kernel ignores, and the dense formula does not
    assert_same(
        partial(fastmmd.cka, kernel=kernel, backend=backend),
        lambda x, y: exact_cka(x - shift, y - shift, kernel),
        x,
        y,
        device,
    )


@pytest.mark.parametrize("normalised", [False, True], ids=["hsic", "cka"])
def test_every_derivative_over_several_tiles(normalised, monkeypatch):
    monkeypatch.setattr(dependence, "tile_side", lambda rows: 4)
    x, y = torch.randn(2, 7, 2, dtype=torch.float64)

    def results(function):
        def loss(y, sigma):
            return function(x, y, kernel=Gaussian(sigma), y_kernel=Gaussian(1.5), unbiased=True)

        sigma, leaf = torch.tensor(2.0, dtype=torch.float64), y.clone().requires_grad_()
        (first,) = torch.autograd.grad(loss(leaf, 2.0), leaf, create_graph=True)
        return (
            torch.autograd.grad(first.square().sum(), leaf),
            grad(loss, (0, 1))(y, sigma),
            jvp(grad(loss), (y, sigma), (y.cos(), sigma)),
            jvp(lambda z: jvp(partial(loss, sigma=2.0), (z,), (z.sin(),))[1], (y,), (y.cos(),)),
            vmap(grad(loss), (0, None))(torch.stack([y, y.sin()]), 2.0),
        )

    ours, exact = (fastmmd.cka, exact_cka) if normalised else (fastmmd.hsic, reference.hsic)
    torch.testing.assert_close(results(ours), results(exact))


def test_a_gpu_takes_covariances_for_many_short_rows():
    pytest.importorskip("triton")
    from launches import empty, work_of

    assert "centre" in work_of(fastmmd.cka, empty(5000, 500), empty(5000, 500)).names
    assert "centre" not in work_of(fastmmd.cka, empty(50_000, 500), empty(50_000, 500)).names
