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
    given = {"weights": fastmmd.cmmd_weights(y, ridge=1).to(device)} if kind == "cached" else {}
    loss = partial(fastmmd.CMMDLoss(**options, backend=backend), x.to(device), y.to(device), **given)
    found = regimes.value_and_gradients(loss, x_gen.to(device))
    expected = regimes.value_and_gradients(partial(reference.cmmd, x, y, **options), x_gen.double())
    assert max(map(regimes.relative_error, (found[0], *found[1]), (expected[0], *expected[1]))) <= 3e-5


@pytest.mark.parametrize("batch_dims", [0, 1])
@pytest.mark.parametrize("shape", [(6,), (6, 1), (6, 2, 3)], ids=str)
def test_draws_on_their_own_axis_take_the_defaults_that_learn(shape, batch_dims):
    batch = (3,) * batch_dims
    x, y, x_gen = torch.randn(*batch, *shape), torch.randn(*batch, 6, 2), torch.randn(3, *batch, *shape)
    flat = torch.cat(list(x_gen), batch_dims)
    loss = partial(fastmmd.cmmd, x, y, batch_dims=batch_dims)
    expected = loss(flat, draws=3, kernel=Energy(), ridge=1)
    for found in loss(x_gen), loss(x_gen, draws=3), loss(x_gen.numpy()), loss(flat, draws=3):
        assert torch.equal(found, expected)
    assert torch.equal(loss(x_gen, sigmas=2), loss(flat, draws=3, sigmas=2, ridge=1))
    assert torch.equal(loss(x_gen, ridge=0.1), loss(flat, draws=3, kernel=Energy(), ridge=0.1))
    assert torch.equal(loss(x_gen[:1]), loss(x_gen[0], sigmas=fastmmd.PAPER_SIGMAS, ridge=0.01))


def test_the_axis_has_its_gradient_also_when_compiled():
    x, y, x_gen = torch.randn(6, 3), torch.randn(6, 2), torch.randn(2, 6, 3)
    torch.compiler.reset()
    expected = regimes.value_and_gradients(partial(reference.cmmd, x, y), x_gen.double())[1][0]
    for loss in fastmmd.CMMDLoss(), torch.compile(fastmmd.cmmd, fullgraph=True, backend="aot_eager"):
        assert (
            regimes.relative_error(regimes.value_and_gradients(partial(loss, x, y), x_gen)[1][0], expected)
            < 1e-5
        )


def test_one_real_row_keeps_the_flat_reading():
    x, x_gen, y_gen = torch.randn(1, 3), torch.randn(4, 1, 3), torch.randn(4, 1)
    assert fastmmd.cmmd(x, y_gen[:1], x_gen, y_gen) == fastmmd.cmmd(x, y_gen[:1], x_gen[:, 0], y_gen)
    assert fastmmd.cmmd(x, y_gen[:1], x_gen) == fastmmd.cmmd(x, y_gen[:1], x_gen[:, 0], draws=4)


def test_draws_need_their_rows_and_shared_conditions():
    x = torch.zeros(4, 1)
    with pytest.raises(ValueError, match="draws=2 needs 8"):
        fastmmd.cmmd(x, x, x, draws=2)
    with pytest.raises(ValueError, match="y_gen must be None"):
        fastmmd.cmmd(x, x, x.repeat(2, 1), x, draws=2)
    with pytest.raises(ValueError, match=r"first axis holds 2 draws.*y_gen must be None"):
        fastmmd.cmmd(x, x, x.expand(2, 4, 1), x)
    for draws in 1, 3:
        with pytest.raises(ValueError, match=f"first axis holds 2 draws.*but draws={draws}"):
            fastmmd.cmmd(x, x, x.expand(2, 4, 1), draws=draws)


def loss(x_gen, columns=1, **options):
    return fastmmd.cmmd(torch.zeros(64), torch.arange(64.0 * columns).view(64, -1), x_gen, **options)


@pytest.fixture
def said(monkeypatch):
    monkeypatch.setattr("fastmmd._losses.cmmd.warned", set())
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
    assert "(draws, *x.shape)" in message and "conditional.md" in message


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
