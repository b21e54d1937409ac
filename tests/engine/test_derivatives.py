"""Second derivatives, forward mode and torch.func, against autograd through the dense float64 formulas."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import fastmmd
from bench import regimes
from fastmmd import reference
from fastmmd._engine import tiles
from fastmmd.kernels import Energy, Gaussian, Laplace, Linear, Matern, Polynomial, RationalQuadratic

KERNELS = [
    *(Gaussian((1, 2)), Laplace(2), Matern(2), Matern(2, 2.5), RationalQuadratic((1, 3), 0.7)),
    *(Energy(), Energy(2), Polynomial(), Linear()),
]
LABELS = [0, 1, 0, 1]
# Each maps 4 × 6 numbers to one: two sets, and conditions, weights or widths.
LOSSES = {
    "mmd2": lambda on, a, b, y: on.mmd2(a, b, sigmas=(1, 2)),
    "weighted": lambda on, a, b, y: on.mmd2(
        a, b, a_weights=y[:, 0].exp(), unbiased=True, kernel=Polynomial()
    ),
    "widths": lambda on, a, b, y: on.mmd2(a, b, kernel=Matern(y[0].exp())),
    "cmmd": lambda on, a, b, y: on.cmmd(a, y, b, ridge=0.5),
    "separate": lambda on, a, b, y: on.cmmd(
        a, y, b[1:], y[1:] + 0.5, y_kernel=Laplace(y[0, 0].exp()), ridge=0.5
    ),
    "labels": lambda on, a, b, y: on.cmmd(a, y.new_tensor(LABELS).long(), b, kernel=Energy()),
    "draws": lambda on, a, b, y: on.cmmd(a, y, torch.cat([b, b * b]), draws=2, ridge=0.5),
    "gram": lambda on, a, b, y: on.gram(a, b, kernel=Laplace(2)).square().sum() + on.rbf_gram(a).sin().sum(),
    "matmul": lambda on, a, b, y: on.kernel_matmul(a, b, y, kernel=RationalQuadratic(1)).square().sum(),
    "rke": lambda on, a, b, y: on.rke(a, kernel=Laplace((1, 2))) + on.rke(b, sigma=y[0, 0].exp()),
    "spectra": lambda on, a, b, y: on.vendi(a, sigma=1.0) + on.rrke(a, b, sigma=2.0),
}
EXACT = SimpleNamespace(
    **{name: getattr(reference, name) for name in reference.__all__},
    kernel_matmul=lambda a, b, v, kernel: reference.gram(a, b, kernel=kernel) @ v,
)
close = partial(torch.testing.assert_close, rtol=1e-7, atol=1e-9)


def both(loss, backend="auto"):
    ours = SimpleNamespace(**{name: partial(getattr(fastmmd, name), backend=backend) for name in vars(EXACT)})
    return [lambda z, on=on: loss(on, *z.split(2, 1)) for on in (ours, EXACT)]


@pytest.fixture
def point(device):
    return torch.randn(4, 6, dtype=torch.float64, device=device)


def penalty_gradient(function, z):
    z = z.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(function(z), z, create_graph=True)
    return gradient, *torch.autograd.grad(gradient.square().sum(), z)


@pytest.mark.parametrize("name", LOSSES)
def test_gradient_penalties(name, backend, point):
    close(*(penalty_gradient(function, point) for function in both(LOSSES[name], backend)))


@pytest.mark.parametrize("name", LOSSES)
def test_gradgradcheck(name, point):
    function = both(LOSSES[name])[0]
    assert torch.autograd.gradgradcheck(
        function, [point.requires_grad_()], fast_mode=True, check_fwd_over_rev=True
    )


TRANSFORMS = {
    "vmap": lambda f, z: vmap(f)(torch.stack([z, z.sin()])),
    "vmap of grad": lambda f, z: vmap(grad(f), in_dims=2)(torch.stack([z, z.sin()], 2)),
    "jvp": lambda f, z: jvp(f, (z,), (z.cos(),)),
    "hessian": lambda f, z: hessian(f)(z),
    "forward twice": lambda f, z: jvp(lambda x: jvp(f, (x,), (x.cos(),))[1], (z,), (z.sin(),)),
    "reverse of forward": lambda f, z: jacrev(jacfwd(f))(z),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", LOSSES)
def test_torch_func(name, transform, point):
    ours, exact = both(LOSSES[name])
    # Torch's own solve has wrong second derivatives if the first is in forward mode, so these start in
    # reverse.
    in_reverse = {
        "forward twice": lambda f, z: jvp(lambda x: (grad(f)(x) * x.cos()).sum(), (z,), (z.sin(),)),
        "reverse of forward": lambda f, z: jacrev(jacrev(f))(z),
    }
    close(TRANSFORMS[transform](ours, point), (TRANSFORMS | in_reverse)[transform](exact, point))


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_the_hessian_of_every_kernel(kernel, backend, point):
    point[0, 2:4] = point[0, :2]  # a pair at r = 0
    functions = both(lambda on, a, b, y: on.mmd2(a, b, kernel=kernel), backend)
    close(
        *(jvp(grad(function), (point,), (point.cos() + torch.arange(6).to(point),)) for function in functions)
    )


@pytest.mark.parametrize("name", ["mmd2", "weighted", "cmmd"])
def test_third_derivatives(name, point):
    def third(function):
        return grad(lambda z: grad(lambda z: grad(function)(z).square().sum())(z).square().sum())(point)

    close(*map(third, both(LOSSES[name])))


@pytest.mark.parametrize("name", ["mmd2", "cmmd", "matmul"])
def test_dual_tensors_and_batched_backward_passes(name, point):
    def tangent(function):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(point, point.cos()))).tangent

    close(*map(tangent, both(LOSSES[name])))
    close(*(torch.autograd.functional.hessian(f, point, vectorize=True) for f in both(LOSSES[name])))


@pytest.mark.parametrize("name", ["gram", "cmmd", "matmul", "mmd2"])
def test_a_backward_pass_through_a_dual_tensors_tangent(name, point):
    (ours, exact), direction, leaf = both(LOSSES[name]), point.cos(), point.clone().requires_grad_()
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(ours(forward_ad.make_dual(leaf, direction))).tangent
    close(torch.autograd.grad(tangent, leaf)[0], torch.autograd.functional.vhp(exact, point, direction)[1])


def test_autograd_around_vmap(point):
    close(
        *(
            penalty_gradient(lambda z, f=f: vmap(f)(torch.stack([z, 2 * z])).sum(), point)
            for f in both(LOSSES["cmmd"])
        )
    )


@pytest.mark.parametrize("regime", ["plain", "offset", "clusters", "duplicates"])
def test_a_float32_hessian_vector_product_over_several_tiles(regime, backend, device, monkeypatch):
    monkeypatch.setattr(tiles, "tile_side", lambda rows: 64)
    a, b, _ = regimes.make(regime, 70, 60, 10)
    ours = partial(fastmmd.mmd2, a.to(device), sigmas=3, backend=backend)
    found = penalty_gradient(ours, b.to(device))
    expected = penalty_gradient(partial(reference.mmd2, a, sigmas=3), b.double())
    assert max(map(regimes.relative_error, found, expected)) <= 1e-4


@pytest.mark.parametrize("weighted", [False, True])
def test_a_repeated_call_has_every_derivative(weighted, backend, device):
    a, b = torch.randn(2, 9, 3, device=device).unbind()
    weights = torch.rand(9, 9, device=device)

    def loss(z):
        return (
            fastmmd.cmmd(a, None, z, weights=weights, backend=backend)
            if weighted
            else fastmmd.mmd2(z, a, backend=backend)
        )

    first, again = (penalty_gradient(loss, b) for _ in range(2))
    torch.testing.assert_close(first, again)
    value = loss(b.requires_grad_())
    torch.testing.assert_close(torch.autograd.grad(3 * value, b, retain_graph=True)[0], 3 * first[0])
    torch.testing.assert_close(torch.autograd.grad(2 * value, b)[0], 2 * first[0])
