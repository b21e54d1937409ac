"""A user's own kernel gives what the built-in kernel of the same formula gives, in every function."""

import pytest
import torch

import fastmmd
from fastmmd import reference
from fastmmd._engine import tiles
from fastmmd.kernels import Energy, Gaussian, Laplace, Radial, RationalQuadratic

PROFILES = {
    Gaussian: lambda t, sigma: (-t / (2 * sigma**2)).exp(),
    Laplace: lambda t, sigma: (-(t / sigma**2).sqrt()).exp(),
}
WEIGHTS, LABELS = torch.linspace(0, 1, 70), torch.arange(70) % 3
DIFFERENTIABLE = {
    "mmd2": lambda a, b, **how: fastmmd.mmd2(a, b[:50], **how),
    "weighted": lambda a, b, **how: fastmmd.mmd2(a, b, unbiased=True, b_weights=WEIGHTS.to(a.device), **how),
    "draws": lambda a, b, **how: fastmmd.cmmd(a, a[:, :2], torch.cat([b, b.sin()]), draws=2, ridge=1, **how),
    "labels": lambda a, b, **how: fastmmd.cmmd(a, LABELS.to(a.device), b, **how),
    "y_kernel": lambda a, b, kernel, **how: fastmmd.cmmd(a, b, a.cos(), y_kernel=kernel, ridge=1, **how),
    "gram": lambda a, b, **how: fastmmd.gram(b, **how),
    "kernel_matmul": lambda a, b, **how: fastmmd.kernel_matmul(a, b, a, **how),
    "witness": lambda a, b, **how: fastmmd.witness(a, b, a, **how),
    "hsic": lambda a, b, **how: fastmmd.hsic(b, a + b, **how),
    "cka": lambda a, b, **how: fastmmd.cka(a + b, b, unbiased=True, **how),
    "rke": lambda a, b, **how: fastmmd.rke(b, **how),
    "rrke": lambda a, b, **how: fastmmd.rrke(a, b, **how),
    "vendi": lambda a, b, **how: fastmmd.vendi(b, **how),
}


@pytest.fixture(autouse=True)
def several_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE_BYTES", 1)


@pytest.mark.parametrize("kind", PROFILES)
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_values_and_gradients_in_rows_and_in_what_it_closes_over(name, kind, backend, device):
    a, b = torch.randn(2, 70, 5, device=device)
    leaves = b.requires_grad_(), (sigma := torch.tensor(2.0, device=device, requires_grad=True))
    own = DIFFERENTIABLE[name](a, b, kernel=Radial(lambda t: PROFILES[kind](t, sigma)), backend=backend)
    built_in = DIFFERENTIABLE[name](a, b, kernel=kind(sigma), backend="torch")
    assert own.dtype == torch.float32
    for got, expected in zip(
        (own, *torch.autograd.grad(own.sum(), leaves)),
        (built_in, *torch.autograd.grad(built_in.sum(), leaves)),
        strict=True,
    ):
        assert (got - expected).norm() <= 1e-4 * expected.norm()


def test_estimates_and_tests():
    a, b = torch.randn(2, 150, 3)
    calls = [
        lambda **how: fastmmd.mmd_test(a, b, seed=0, **how),
        lambda **how: fastmmd.hsic_test(a, b, seed=0, **how),
        lambda **how: fastmmd.cmmd_test(a, a[:, :1].sign(), b, seed=0, **how),
    ]
    own = Radial(lambda t: -t.sqrt())
    for call in calls:
        got, expected = call(kernel=own), call(kernel=Energy())
        assert (got.statistic, got.pvalue) == pytest.approx((expected.statistic, expected.pvalue), rel=3e-3)
    assert fastmmd.mmd_estimate(a, b, kernel=own) == pytest.approx(
        fastmmd.mmd_estimate(a, b, kernel=Energy()), rel=1e-3
    )
    with pytest.raises(ValueError, match="positive at 0"):
        fastmmd.rke(a, kernel=own)
    with pytest.raises(ValueError, match="elementwise"):
        fastmmd.mmd2(a, b, kernel=Radial(torch.sum))


@pytest.mark.parametrize("kind", PROFILES)
def test_second_derivatives_where_rows_are_equal(kind):
    a = torch.randn(4, 2, dtype=torch.float64)
    b, own = torch.cat([a[:2], a[:1] + 1]), Radial(lambda t: PROFILES[kind](t, 1.0))
    expected = torch.func.hessian(lambda rows: reference.mmd2(a, rows, kernel=kind(1.0)))(b)
    torch.testing.assert_close(
        torch.func.hessian(lambda rows: fastmmd.mmd2(a, rows, kernel=own))(b), expected, rtol=1e-5, atol=1e-5
    )


def test_no_tile_is_kept_for_the_gradient():
    a, b, sizes = torch.randn(300, 2), torch.randn(300, 2, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: sizes.append(saved.numel()) or saved, lambda saved: saved
    ):
        fastmmd.mmd2(a, b, kernel=Radial(lambda t: (-t).exp()))
    assert max(sizes) <= b.numel()


def test_it_compiles_as_one_graph():
    a, b, kernel = *torch.randn(2, 20, 3), Radial(lambda t: 1 / (1 + t))
    compiled = torch.compile(
        lambda rows: fastmmd.mmd2(a, rows, kernel=kernel), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(compiled(b), reference.mmd2(a, b, kernel=kernel).float())


class Profile(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(2.0, dtype=torch.float64))

    def forward(self, t):
        return 1 / (1 + t / self.scale)


@pytest.mark.parametrize("name", ["mmd2", "kernel_matmul", "hsic"])
def test_higher_derivatives_reach_what_it_closes_over(name):
    a, b = torch.randn(2, 70, 2, dtype=torch.float64)
    scale, profile = torch.tensor(3.0, dtype=torch.float64), Profile()

    class Loss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.profile = profile

        def forward(self, z):
            return DIFFERENTIABLE[name](a, z, kernel=Radial(self.profile)).sum()

    def results(loss):
        leaves = b.clone().requires_grad_(), scale.clone().requires_grad_()
        (first,) = torch.autograd.grad(loss(*leaves), leaves[0], create_graph=True)
        second = torch.func.jvp(torch.func.grad(loss, (0, 1)), (b, scale), (b.cos(), scale))
        return torch.autograd.grad(first.square().sum(), leaves), second

    torch.testing.assert_close(
        results(lambda z, scale: torch.func.functional_call(Loss(), {"profile.scale": scale}, z)),
        results(
            lambda z, scale: DIFFERENTIABLE[name](a, z, kernel=RationalQuadratic((scale / 2).sqrt())).sum()
        ),
        rtol=1e-5,
        atol=1e-8,
    )


def test_a_tensor_that_a_profile_hides_still_gets_its_gradient():
    class Divide(torch.autograd.Function):
        @staticmethod
        def forward(ctx, t, scale):
            ctx.save_for_backward(t, scale)
            return t / scale

        @staticmethod
        def backward(ctx, upstream):
            t, scale = ctx.saved_tensors
            return upstream / scale, -(upstream * t).sum() / scale**2

    (a, b), scale = torch.randn(2, 70, 2), torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    hidden, seen = (
        torch.autograd.grad(fastmmd.mmd2(a, b, kernel=Radial(lambda t, f=f: (-f(t, scale)).exp())), scale)
        for f in (Divide.apply, torch.div)
    )
    torch.testing.assert_close(hidden, seen)
