"""The scoring rules of ensembles."""

from functools import partial

import pytest
import torch

import fastmmd
from bench import regimes
from fastmmd import kernels, reference

KERNELS = [
    kernels.Energy(),
    kernels.Energy(1.5),
    kernels.Gaussian((0.7, 3.0)),
    kernels.Laplace(2.0),
    kernels.Matern(2.0),
    kernels.RationalQuadratic(2.0),
    kernels.Polynomial(),
    kernels.Linear(),
    kernels.Radial(lambda t: 1 / (1 + t)),
]


def by_definition(x, x_gen, **options):
    return torch.stack([reference.kernel_score(x[i], x_gen[:, i], **options) for i in range(len(x))])


def assert_scores(loss, x, x_gen, device, **options):
    """Each observation's value and gradients, under an upstream gradient that tells them apart."""

    def outputs(function, *tensors):
        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        value = function(*leaves, **options)
        gradients = torch.autograd.grad(value, leaves, torch.arange(1, len(x) + 1).to(value))
        return [each.cpu().double() for each in (value, gradients[0], gradients[1].movedim(1, 0))]

    found = outputs(loss, x.to(device), x_gen.to(device))
    expected = outputs(by_definition, x.double(), x_gen.double())
    for index in range(len(x)):
        gram = reference.gram(x_gen[:, index], x[index, None], kernel=options.get("kernel", KERNELS[0]))
        allowed = 3e-5 * expected[0][index].abs() + 3e-7 * gram.abs().mean().clamp(min=1)
        assert (found[0][index] - expected[0][index]).abs() <= allowed
        for got, wanted in zip(found[1:], expected[1:], strict=True):
            assert (got[index] - wanted[index]).norm() <= 1e-4 * wanted[index].norm() + 1e-12


def test_three_draws_of_one_number(backend, device):
    x, x_gen = torch.zeros(1, device=device), torch.tensor([[1.0], [2.0], [4.0]], device=device)
    assert fastmmd.kernel_score(x, x_gen, backend=backend).tolist() == pytest.approx([4 / 3])
    assert fastmmd.kernel_score(x, x_gen, fair=False, backend=backend).tolist() == pytest.approx([5 / 3])


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: type(kernel).__name__)
@pytest.mark.parametrize(("draws", "features", "fair"), [(4, 1, True), (3, 5, False), (9, 40, True)])
def test_every_kernel_follows_the_definition(kernel, draws, features, fair, backend, device):
    x, x_gen = torch.randn(5, features), torch.randn(draws, 5, features)
    assert_scores(partial(fastmmd.kernel_score, backend=backend), x, x_gen, device, kernel=kernel, fair=fair)


@pytest.mark.parametrize("features", [1, 3, 40, 150])
def test_large_ensembles(features, backend, device):
    x, x_gen = torch.randn(2, features) + 1e3, torch.randn(150, 2, features) + 1e3
    assert_scores(partial(fastmmd.kernel_score, backend=backend), x, x_gen, device)


@pytest.mark.parametrize("features", [1, 3])
def test_ties_as_in_rainfall(features, backend, device):
    x, x_gen = (torch.randn(6, features) - 1).relu(), (torch.randn(7, 6, features) - 1).relu()
    x[0], x_gen[:, 0] = 0, 0
    assert_scores(partial(fastmmd.kernel_score, backend=backend), x, x_gen, device)


@pytest.mark.parametrize("features", [1, 12])
def test_a_batch_past_the_workspace_goes_in_rounds(features, monkeypatch, events, device):
    monkeypatch.setattr(pytest.importorskip("fastmmd._engine.triton.program"), "WORKSPACE_BYTES", 8000)
    x, x_gen = torch.randn(7, features), torch.randn(3, 7, features)
    assert_scores(partial(fastmmd.kernel_score, backend="triton"), x, x_gen, device)
    assert events.count("triton:finish") > 1


@pytest.mark.parametrize("batch_dims", [0, 1, 2, 3])
@pytest.mark.parametrize("dim", [0, 1, 2, -1])
def test_the_draws_may_lie_on_any_axis(dim, batch_dims):
    x, x_gen = torch.randn(2, 3, 4), torch.randn(5, 2, 3, 4, requires_grad=True)
    batch = x.shape[:batch_dims]
    found = fastmmd.kernel_score(x, x_gen.movedim(0, dim).contiguous(), dim=dim, batch_dims=batch_dims)
    expected = by_definition(x.reshape(batch.numel(), -1), x_gen.reshape(5, batch.numel(), -1)).view(batch)
    upstream = torch.rand(batch)
    torch.testing.assert_close(found, expected.float())
    torch.testing.assert_close(*(torch.autograd.grad(each, x_gen, upstream)[0] for each in (found, expected)))


@pytest.mark.parametrize("features", [1, 3, 40])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_missing_value_spoils_its_own_score_alone(bad, features, backend, device):
    x, x_gen = torch.randn(6, features, device=device), torch.randn(3, 6, features, device=device)
    x[1, 0], x_gen[2, 4, -1] = bad, bad
    score = fastmmd.kernel_score(x, x_gen.requires_grad_(), backend=backend)
    spoiled = [False, True, False, False, True, False]
    assert score.isnan().tolist() == spoiled
    assert torch.autograd.grad(score.sum(), x_gen)[0].isnan().any(2).any(0).tolist() == spoiled


@pytest.mark.parametrize("kernel", [KERNELS[0], KERNELS[2], KERNELS[6]], ids=str)
def test_every_derivative(kernel):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 2), (3, 2, 2))]
    score = partial(fastmmd.kernel_score, kernel=kernel)
    assert torch.autograd.gradcheck(score, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(score, inputs)
    found, expected = (
        torch.func.hessian(lambda z, f=f: f(inputs[0], z, kernel=kernel).sum())(inputs[1])
        for f in (fastmmd.kernel_score, by_definition)
    )
    torch.testing.assert_close(found, expected)


def test_a_bandwidth_is_learned():
    x, x_gen, sigma = torch.randn(4, 2), torch.randn(3, 4, 2), torch.tensor(1.5, requires_grad=True)
    found = fastmmd.kernel_score(x, x_gen, sigmas=sigma).sum()
    expected = by_definition(x, x_gen, kernel=kernels.Gaussian(sigma)).sum()
    assert regimes.relative_error(*(torch.autograd.grad(each, sigma)[0] for each in (found, expected))) < 1e-5


def test_it_compiles_as_one_graph():
    torch.compiler.reset()
    compiled = torch.compile(fastmmd.kernel_score, fullgraph=True, backend="aot_eager")
    assert_scores(compiled, torch.randn(5, 3), torch.randn(4, 5, 3), "cpu")


def test_the_fair_score_is_least_at_the_true_spread():
    x, noise = torch.randn(200_000), torch.randn(2, 200_000)

    def best(fair):
        return min(
            (0.25, 0.5, 0.8, 1, 1.25), key=lambda s: fastmmd.kernel_score(x, s * noise, fair=fair).mean()
        )

    assert (best(True), best(False)) == (1, 0.5)


@pytest.mark.parametrize("fair", [True, False])
def test_it_matches_scoringrules(fair):
    scoringrules = pytest.importorskip("scoringrules")
    x, x_gen = torch.randn(20, 3, dtype=torch.float64), torch.randn(20, 7, 3, dtype=torch.float64)
    theirs = {"estimator": "fair" if fair else "nrg", "backend": "numpy"}
    ours = partial(fastmmd.kernel_score, x, x_gen, dim=1, fair=fair)
    arrays = x.numpy(), x_gen.numpy()
    assert ours().numpy() == pytest.approx(scoringrules.es_ensemble(*arrays, **theirs))
    assert ours(batch_dims=2).numpy() == pytest.approx(scoringrules.crps_ensemble(*arrays, 1, **theirs))
    assert ours(sigmas=1).numpy() == pytest.approx(scoringrules.gksmv_ensemble(*arrays, **theirs))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 4, 2), {}, "at least two draws"),
        ((3, 4, 2), {"sigmas": "median"}, "improper"),
        ((3, 4, 2), {"kernel": kernels.Laplace("ladder")}, "improper"),
        (
            (4, 3, 2),
            {},
            r"x_gen has shape \(4, 3, 2\), but needs that of x, \(4, 2\), with the draws at dim=0",
        ),
        ((4, 2), {}, "needs that of x"),
        ((3, 4, 2), {"dim": 3}, "dim=3"),
        ((3, 4, 2), {"batch_dims": 3}, "batch_dims=3"),
        ((0, 4, 2), {}, "empty"),
    ],
)
def test_mistakes_are_named(shape, options, message):
    with pytest.raises(ValueError, match=message):
        fastmmd.kernel_score(torch.zeros(4, 2), torch.zeros(shape), **options)
