"""Neighbours, precision and recall, and the Fréchet distance."""

import numpy as np
import pytest
import torch

import fastmmd
from fastmmd._engine import tiles


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("features", [1, 40])
def test_nearest_is_exact_for_offsets_near_copies_and_duplicates(features, own, backend, device, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE_BYTES", 4 * 256**2)
    b = torch.randn(500, features, device=device) + 1e3
    b[:20], b[20:40] = b[40:60], b[60:80] + 1e-3
    a = b if own else torch.cat([b[:50], b[50:90] + 2e-4, b[:30] + torch.randn_like(b[:30])])
    exact = (a.double()[:, None] - b.double()).norm(dim=2)
    exact = exact.fill_diagonal_(torch.inf) if own else exact
    distances, indices = fastmmd.nearest(a, None if own else b, k=3, backend=backend)
    torch.testing.assert_close(distances, exact.topk(3, largest=False).values.float(), rtol=1e-6, atol=0)
    torch.testing.assert_close(distances, exact.gather(1, indices).float(), rtol=1e-6, atol=0)


def test_precision_and_recall_are_those_of_prdc(backend, device, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE_BYTES", 4 * 256**2)
    real, generated = torch.randn(400, 12), 0.9 * torch.randn(330, 12) + 0.3
    expected = pytest.importorskip("prdc").compute_prdc(real.double().numpy(), generated.double().numpy(), 5)
    assert fastmmd.precision_recall(
        real.to(device), generated.to(device), backend=backend
    )._asdict() == pytest.approx(expected)


def test_the_frechet_distance_is_that_of_scipy():
    a, b = (
        torch.randn(rows, 9).double().numpy() @ np.random.default_rng(rows).normal(size=(9, 9))
        for rows in (200, 90)
    )
    first, second = np.cov(a.T), np.cov(b.T)
    spread = np.trace(first + second - 2 * pytest.importorskip("scipy.linalg").sqrtm(first @ second).real)
    assert fastmmd.frechet_distance(a, b).item() == pytest.approx(
        np.square(a.mean(0) - b.mean(0)).sum() + spread
    )


def test_the_frechet_distance_of_fewer_rows_than_features():
    a = torch.randn(5, 40, dtype=torch.float64)
    a -= a.mean(0)
    assert fastmmd.frechet_distance(a, 3 * a + 1).item() == pytest.approx(40 + 4 * a.var(0).sum().item())


@pytest.mark.parametrize("far", [1e6, 1e8])
def test_a_far_row_has_its_true_neighbours(far, backend, device):
    a, b = torch.randn(2, 300, 16, device=device)
    a[0] = far
    within, across = (
        torch.cdist(a.double(), z.double(), compute_mode="donot_use_mm_for_euclid_dist") for z in (a, b)
    )
    nearest = within.fill_diagonal_(torch.inf).topk(5, largest=False)
    assert torch.equal(fastmmd.nearest(a, k=5, backend=backend).indices, nearest.indices)
    assert torch.equal(
        fastmmd.nearest(a, b, k=5, backend=backend).indices, across.topk(5, largest=False).indices
    )
    precision = (across < nearest.values[:, -1:]).any(0).double().mean().item()
    assert fastmmd.precision_recall(a, b, backend=backend).precision == pytest.approx(precision)


@pytest.mark.parametrize("levels", [1, 3, 8])
def test_a_perfect_model_of_a_few_distinct_rows(levels, backend, device):
    real, generated = torch.nn.functional.one_hot(torch.randint(levels, (2, 600, 3), device=device)).float()
    scores = fastmmd.precision_recall(real, generated, backend=backend)
    assert min(scores) > 0.85 and scores.density < 1.15


def test_a_model_that_repeats_half_of_them_loses_recall():
    real, generated = torch.randint(10, (600,)).float(), torch.randint(5, (600,)).float()
    precision, recall, _, coverage = fastmmd.precision_recall(real, generated)
    assert precision > 0.9 and (recall, coverage) == pytest.approx((0.5, 0.5), abs=0.07)
