"""Seeds, frames, zero weights, module options and results behave alike everywhere."""

import math

import pytest
import torch
from torch import nn

import fastmmd
from fastmmd.kernels import Energy, Laplace, Radial

A, B = torch.tensor([0.0, 1.0]), torch.tensor([2.0, 4.0])


@pytest.mark.parametrize("padding", [-100, math.nan])
@pytest.mark.parametrize(("rule", "expected"), [("ladder", 3.885), ("median", 0.770)])
def test_padding_moves_no_bandwidth(rule, expected, padding, backend, device):
    a, b = A.to(device), torch.tensor([2, 4, padding, padding], device=device).float().requires_grad_()
    weights = torch.tensor([1.0, 1, 0, 0], device=device)

    def loss(weights):
        return fastmmd.mmd2(a, b, sigmas=rule, b_weights=weights, backend=backend)

    # Under vmap, as on a GPU, the weights cannot be looked at.
    for value in (loss(weights), torch.func.vmap(loss)(weights[None])[0]):
        assert value.item() == pytest.approx(expected, abs=5e-4)
        gradient = torch.autograd.grad(value, b)[0]
        assert gradient[:2].abs().min() > 0 and gradient[2:].tolist() == [0, 0]


def test_module_options_may_change():
    loss = fastmmd.MMDLoss()
    loss.sigmas = 1.0
    assert loss(A, B).item() == pytest.approx(0.994278, abs=2e-6)
    loss.kernel = Laplace(nn.Parameter(torch.tensor(1.0)))
    assert list(loss.state_dict()) == ["kernel_sigmas"]
    loss.kernel = Laplace(torch.tensor(2.0))
    assert loss(A, B) == fastmmd.mmd2(A, B, kernel=Laplace(2.0)) and not list(loss.parameters())
    loss.kernel = Energy()
    assert loss(A, B) == 3.5 and not loss.state_dict()
    with pytest.raises(ValueError, match="sigmas must be positive"):
        loss.sigmas = -1
    assert loss(A, B) == 3.5
    with pytest.raises(ValueError, match="sigmas must be positive"):
        fastmmd.MMDLoss(sigmas=-1)


@pytest.mark.parametrize(
    "options",
    [
        {"sigmas": [nn.Parameter(torch.tensor(1.0)), 3.0]},
        {"kernel": Laplace([nn.Parameter(torch.tensor(1.0)), 3.0])},
        {"kernel": Radial(nn.PReLU(dtype=torch.float64))},
    ],
)
def test_parameters_inside_options_are_learned(options):
    loss = fastmmd.MMDLoss(**options)
    loss(A, B).backward()
    assert [parameter.grad is not None for parameter in loss.parameters()] == [True]


@pytest.mark.parametrize(
    "function",
    [
        fastmmd.mmd2,
        fastmmd.median_sigma,
        fastmmd.frechet_distance,
        lambda a, b: fastmmd.rrke(a, b, sigma=1),
        lambda a, b: fastmmd.kid(a, b).value,
    ],
)
def test_frames_of_numbers_are_their_values_matched_by_name(function):
    pd = pytest.importorskip("pandas")
    a, b = torch.randn(2, 30, 3).numpy()
    frames = [pd.DataFrame(rows, columns=["x", "y", "z"]) for rows in (a, b)]
    assert float(function(frames[0], frames[1][["z", "x", "y"]])) == pytest.approx(float(function(a, b)))
    assert fastmmd.hsic(frames[0], frames[1]["x"]) == fastmmd.hsic(a, b[:, 0])


@pytest.mark.parametrize(
    "function",
    [
        fastmmd.mmd_test,
        fastmmd.hsic_test,
        lambda a, b, seed: fastmmd.cmmd_test(a, a.flip(0), b, seed=seed),
        lambda a, b, seed: fastmmd.kid(a, b, pairs=2000, seed=seed),
        lambda a, b, seed: fastmmd.vendi(a, sigma=1, subsample=9, seed=seed),
    ],
)
def test_a_seed_may_be_a_generator(function):
    a, b, source = *torch.randn(2, 61, 2), torch.Generator().manual_seed(5)
    assert function(a, b, seed=source) == function(a, b, seed=5) != function(a, b, seed=source)


def test_a_result_holds_its_null_distribution():
    a, b = torch.randn(2, 60, 2)
    results = {
        "unbiased MMD²": (
            fastmmd.mmd_test(a, b, sigmas=1, permutations=99),
            fastmmd.mmd2(a, b, sigmas=1, unbiased=True),
        ),
        "biased HSIC": (fastmmd.hsic_test(a, b, permutations=99), fastmmd.hsic(a, b)),
    }
    for name, (result, statistic) in results.items():
        assert (result.statistic_name, result.statistic) == (name, pytest.approx(statistic.item(), rel=1e-3))
        assert result.pvalue == (1 + (result.null_distribution >= result.statistic).sum().item()) / 100
