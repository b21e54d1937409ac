"""HSIC and CKA beside their definitions."""

from functools import partial

import pytest
import torch

import fastmmd
from bench.regimes import relative_error, value_and_gradients
from fastmmd import reference
from fastmmd._engine import dependence
from fastmmd.kernels import Energy, Gaussian, Laplace, Linear, Polynomial


def test_hsic_and_cka_are_those_of_scikit_learn():
    pairwise, preprocessing = (
        pytest.importorskip(f"sklearn.{name}") for name in ("metrics.pairwise", "preprocessing")
    )
    x = torch.randn(300, 5, dtype=torch.float64)
    y = x[:, :3].sin() + torch.randn(300, 3)
    for kernel, gram in (
        (Gaussian(2), partial(pairwise.rbf_kernel, gamma=1 / 8)),
        (Linear(), pairwise.linear_kernel),
    ):
        first, second = (preprocessing.KernelCenterer().fit_transform(gram(rows.numpy())) for rows in (x, y))
        assert fastmmd.hsic(x, y, kernel=kernel, y_kernel=kernel).item() == pytest.approx(
            (first * second).mean()
        )
        assert fastmmd.cka(x, y, kernel=kernel).item() == pytest.approx(
            (first * second).sum() / ((first**2).sum() * (second**2).sum()) ** 0.5
        )


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("kernel", [Laplace(3), Energy(), Polynomial(), Linear()], ids=str)
def test_hsic_and_its_gradient_over_several_tiles(kernel, unbiased, backend, device, monkeypatch):
    monkeypatch.setattr(dependence, "tile_side", lambda rows: 150)
    x = torch.randn(290, 9) + 5
    y = x[:, :4].square() + torch.randn(290, 4)
    options = {"kernel": kernel, "y_kernel": kernel, "unbiased": unbiased}
    value, gradients = value_and_gradients(
        partial(fastmmd.hsic, **options, backend=backend), x.to(device), y.to(device)
    )
    truth, true_gradients = value_and_gradients(partial(reference.hsic, **options), x.double(), y.double())
    assert max(map(relative_error, (value, *gradients), (truth, *true_gradients))) <= 1e-4


def test_hsic_is_a_loss_like_the_others():
    x, y = torch.randn(2, 3, 9, 2, dtype=torch.float64)
    torch.testing.assert_close(torch.func.vmap(fastmmd.hsic)(x, y), fastmmd.hsic(x, y, batch_dims=1))
    assert torch.autograd.gradgradcheck(
        partial(fastmmd.cka, sigmas=1.0), [x[0].requires_grad_(), y[0].requires_grad_()], fast_mode=True
    )
    torch.compiler.reset()
    for loss in (fastmmd.hsic, fastmmd.cka):
        torch.testing.assert_close(
            torch.compile(loss, fullgraph=True, backend="aot_eager")(x[1], y[1]), loss(x[1], y[1])
        )


@pytest.mark.parametrize("scale", [1e9, 1e-12, 1e-25])
def test_cka_does_not_depend_on_scale(scale, backend, device):
    x, y = torch.randn(2, 300, 400, device=device)
    assert fastmmd.cka(x, scale * (x + y), backend=backend).item() == pytest.approx(
        fastmmd.cka(x.double(), (x + y).double()).item(), rel=1e-4
    )
