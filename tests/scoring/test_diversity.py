"""Kernel entropies of small inputs with known answers."""

import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import fastmmd
from fastmmd._scoring import diversity, lanczos
from fastmmd.kernels import Linear

A, B = [0.0, 1.0], [2.0, 4.0]
close = partial(pytest.approx, abs=2e-6)


@pytest.fixture
def on(backend, device):
    """The public functions at σ = 1, taking lists."""

    def bound(function, **fixed):
        def call(*sets, **options):
            tensors = [torch.tensor(rows, device=device) if isinstance(rows, list) else rows for rows in sets]
            return function(*tensors, **{**fixed, **options}, backend=backend)

        return call

    functions = {name: bound(getattr(fastmmd, name), sigmas=1.0) for name in ("mmd2", "cmmd")}
    functions |= {
        name: bound(getattr(fastmmd, name), sigma=1.0) for name in ("rke", "mode_count", "rrke", "vendi")
    }
    return SimpleNamespace(
        **functions, median_sigma=bound(fastmmd.median_sigma), tensor=partial(torch.tensor, device=device)
    )


def test_entropy_and_count(on):
    assert on.rke([0, 0, 10, 10]).item() == close(math.log(2))
    assert on.mode_count([0, 0, 10, 10]).item() == close(2)
    assert on.mode_count(on.tensor([0, 16], dtype=torch.uint8)).item() == close(2)


def test_shared_modes(on):
    assert on.rrke([0, 0, 10, 10], [0, 0]).item() == close(math.log(2))
    assert on.rrke([0], [100]).item() == pytest.approx(10_000)
    rows = torch.linspace(0, 60, 1200).tolist()
    assert on.rrke(rows, rows[::-1]).item() == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(("order", "expected"), [(1, 1.754765), (2, 1.6), (0.5, 1.866025), (math.inf, 4 / 3)])
def test_vendi_orders(on, order, expected):
    assert on.vendi([0, 0, 0, 10], order=order).item() == close(expected)


def test_spread_modes(on, device):
    n, modes, deviation, features = 1000, 5, 0.1, 4
    rows = torch.randn(n, features) * deviation + 50 * (torch.arange(n) % modes)[:, None]
    overlap = (1 + 4 * deviation**2) ** (-features / 2)
    assert on.mode_count(rows.to(device)).item() == pytest.approx(
        1 / (1 / n + (1 - 1 / n) * overlap / modes), rel=0.02
    )


@pytest.fixture
def past_the_limit(monkeypatch):
    """Calls a score as if its matrix were too large to store."""

    def iterated(score, *sets, **options):
        with monkeypatch.context() as patch:
            patch.setattr(diversity, "SPECTRUM_ENTRIES", 1)
            patch.setattr(diversity, "matrix", None)
            patch.setattr(lanczos, "LEADING", 48)
            return score(*sets, **options)

    return iterated


SETS = {
    "spread": lambda: (torch.randn(2, 500, 30) / torch.arange(1, 31).sqrt(), 1.5),
    "flat": lambda: (torch.randn(2, 500, 2), 1.0),
    "repeated": lambda: (torch.randn(200, 20)[torch.randint(200, (2, 500))], 2.5),
    "equal": lambda: (torch.ones(2, 200, 3), 1.0),
    "apart": lambda: (torch.randn(2, 200, 40), 0.5),
}


@pytest.mark.parametrize("name", SETS)
def test_whole_sets_are_within_the_tolerance(name, past_the_limit):
    (a, b), sigma = SETS[name]()
    for order in 0.5, 1, 5, 300, math.inf:
        exact = fastmmd.vendi(a, sigma=sigma, order=order)
        assert abs((past_the_limit(fastmmd.vendi, a, sigma=sigma, order=order) / exact).log()) <= 0.02, order
    exact = fastmmd.rrke(a[:-30], b, sigma=sigma)
    assert abs(past_the_limit(fastmmd.rrke, a[:-30], b, sigma=sigma) - exact) <= 0.02


def test_whole_sets_on_each_backend(backend, device, past_the_limit):
    a, b = torch.randn(2, 150, 12, device=device)
    options = {"sigma": 6.0, "backend": backend}
    assert past_the_limit(fastmmd.vendi, a, **options).item() == pytest.approx(
        fastmmd.vendi(a, sigma=6.0).item(), rel=0.02
    )
    assert past_the_limit(fastmmd.rrke, a, b, **options).item() == pytest.approx(
        fastmmd.rrke(a, b, sigma=6.0).item(), abs=0.02
    )


def test_what_whole_sets_cannot_give_is_refused(past_the_limit, monkeypatch):
    a, b = torch.randn(2, 300, 10)
    with pytest.raises(ValueError, match="no gradient"):
        past_the_limit(fastmmd.vendi, a.clone().requires_grad_(), sigma=2)
    with pytest.raises(ValueError, match="is over 645"):
        past_the_limit(fastmmd.rrke, a, b + 100, sigma=1)
    assert past_the_limit(fastmmd.vendi, a / (torch.arange(300) > 0)[:, None] * 0, sigma=1).isnan()
    monkeypatch.setattr(lanczos, "MOST_STEPS", 1)
    with pytest.raises(ValueError, match=r"came only within 0\.\d+"):
        past_the_limit(fastmmd.rrke, a, b, sigma=2)


def test_the_cosine_vendi_score_is_exact_at_any_size():
    few = torch.randn(6, 8, dtype=torch.float64, requires_grad=True)
    scores = [fastmmd.vendi(rows, kernel=Linear()) for rows in (few, few.repeat(5000, 1))]
    torch.testing.assert_close(*scores)
    torch.testing.assert_close(*(torch.autograd.grad(score, few)[0] for score in scores))
