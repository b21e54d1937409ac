"""Kernel entropies of small inputs with known answers."""

import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import fastmmd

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
