"""Several draws for each condition, and the warnings of `cmmd`."""

import warnings
from functools import partial

import pytest
import torch

import fastmmd
from bench import regimes
from fastmmd import reference
from fastmmd.kernels import Energy


@pytest.mark.parametrize("draws", [2, 3])
@pytest.mark.parametrize("kind", ["dense", "labels", "cached"])
def test_draws_follow_their_definition(kind, draws, backend, device):
    x, x_gen, _ = regimes.make("plain", 11, 11 * draws, 4)
    y, options = regimes.conditions(kind, 11), {"kernel": Energy(), "draws": draws}
    given = {"weights": fastmmd.cmmd_weights(y).to(device)} if kind == "cached" else {}
    loss = partial(fastmmd.CMMDLoss(**options, backend=backend), x.to(device), y.to(device), **given)
    found = regimes.value_and_gradients(loss, x_gen.to(device))
    expected = regimes.value_and_gradients(partial(reference.cmmd, x, y, **options), x_gen.double())
    assert max(map(regimes.relative_error, (found[0], *found[1]), (expected[0], *expected[1]))) <= 3e-5


def test_draws_need_their_rows_and_shared_conditions():
    x = torch.zeros(4, 1)
    with pytest.raises(ValueError, match="draws=2 needs 8"):
        fastmmd.cmmd(x, x, x, draws=2)
    with pytest.raises(ValueError, match="y_gen must be None"):
        fastmmd.cmmd(x, x, x.repeat(2, 1), x, draws=2)


def loss(x_gen, columns=1, **options):
    return fastmmd.cmmd(torch.zeros(64), torch.arange(64.0 * columns).view(64, -1), x_gen, **options)


@pytest.fixture
def said(monkeypatch):
    monkeypatch.setattr("fastmmd._statistics.advice.warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(warning.message) for warning in caught if "draw" in str(warning.message)]


@pytest.mark.parametrize(
    "call",
    [
        loss,
        torch.func.grad(loss),
        lambda z: torch.func.vmap(loss)(z[None]),
        lambda z: torch.compile(loss, fullgraph=True, backend="aot_eager")(z),
    ],
    ids=["eager", "grad", "vmap", "compiled"],
)
def test_a_loss_that_would_collapse_warns_once(call, said):
    torch.compiler.reset()
    for _ in range(2):
        call(torch.randn(64, requires_grad=True))
    (message,) = said()
    assert "draws=2" in message and "conditional.md" in message


def test_other_calls_stay_quiet(said):
    z = torch.randn(64, requires_grad=True)
    (
        loss(z.detach()),
        loss(z, ridge=1),
        loss(z, columns=64),
        loss(z.repeat(2), draws=2),
        loss(z, weights=torch.eye(64)),
    )
    fastmmd.cmmd(z.detach(), torch.arange(64) % 2, z)
    assert said() == []


def test_integer_conditions_with_a_width_warn():
    ages = torch.arange(20, 28)
    with pytest.warns(UserWarning, match="pass floats"):
        fastmmd.cmmd(torch.randn(8), ages, torch.randn(8), y_sigmas=5)
    with pytest.warns(UserWarning, match="pass floats"):
        fastmmd.cmmd_weights(ages, y_sigmas=5)
