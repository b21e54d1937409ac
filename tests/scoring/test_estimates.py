"""Estimates with error bars, and the witness."""

import math

import pytest
import torch

import fastmmd
from fastmmd import reference


def test_kid_is_that_of_torchmetrics_and_torch_fidelity(backend, device):
    a, b = torch.rand(2, 150, 40, dtype=torch.float64) * torch.tensor([1, 1.1])[:, None, None]
    found = fastmmd.kid(a.float().to(device), b.float().to(device), backend=backend)
    assert found.value == pytest.approx(
        pytest.importorskip("torchmetrics.image.kid").poly_mmd(a, b).item(), rel=3e-5
    )
    theirs = pytest.importorskip("torch_fidelity.metric_kid").kid_features_to_metric(
        a, b, kid_subsets=1, kid_subset_size=150, verbose=False
    )
    assert found.value == pytest.approx(theirs["kernel_inception_distance_mean"], rel=3e-5)
    assert fastmmd.kid([0.0, 1.0], [2.0, 4.0]).value == pytest.approx(653)


@pytest.mark.parametrize(("shift", "pairs"), [(0.5, None), (0.0, None), (0.5, 3000)])
def test_the_interval_covers_the_truth(shift, pairs):
    """For unit Gaussians in two dimensions, MMD² at σ = 1 has a closed form."""
    truth = 2 / 3 * (1 - math.exp(-2 * shift**2 / 6))
    found = [
        fastmmd.mmd_estimate(
            torch.randn(120, 2), torch.randn(90, 2) + shift, sigmas=1, pairs=pairs, seed=seed
        )
        for seed in range(200)
    ]
    assert (
        0.89
        <= sum(abs(value - truth) <= 1.96 * error for value, error in found) / 200
        <= (0.99 if shift else 1)
    )


def test_a_budget_caps_the_work_of_an_estimate_and_of_a_test():
    a, b = torch.randn(200_000, 2), torch.randn(150_000, 2) + 0.1
    value, error = fastmmd.mmd_estimate(a, b, sigmas=1, pairs=10_000_000)
    assert abs(value - 2 / 3 * (1 - math.exp(-0.02 / 6))) < 3 * error < 1.5e-3
    assert fastmmd.mmd_test(a, b, sigmas=1, pairs=10_000_000, permutations=99, seed=0).pvalue == 0.01


def test_the_witness_is_high_where_a_has_more_rows(backend, device):
    found = fastmmd.witness(
        *(torch.tensor(rows, device=device) for rows in ([0.0, 0], [0.0, 9], [0.0, 9, 50])),
        sigmas=1,
        backend=backend,
    )
    assert found.tolist() == pytest.approx([0.5, -0.5, 0], abs=1e-6)


@pytest.mark.parametrize("features", [2, 40])
@pytest.mark.parametrize("gradient", [False, True])
def test_the_witness_at_a_sets_own_rows_counts_their_self_pairs(features, gradient):
    a, b = torch.randn(1101, features, requires_grad=gradient), torch.randn(333, features) + 0.3
    means = [reference.rbf_gram(a, rows, sigmas=5).mean(1) for rows in (a, b)]
    found = fastmmd.witness(a, b, a, sigmas=5)
    assert found.requires_grad == gradient
    torch.testing.assert_close(found, (means[0] - means[1]).float(), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("shift", "offset"), [(0, 0), (0.5, 0), (0, 100)])
def test_an_error_bar_is_the_spread_of_the_estimates(shift, offset):
    values, errors = torch.tensor(
        [fastmmd.kid(torch.randn(300, 16) + shift + offset, torch.randn(260, 16) + offset) for _ in range(80)]
    ).T
    assert 0.8 < errors.square().mean().sqrt() / values.std() < 1.6
    assert shift or (values.abs() > 1.96 * errors).sum() <= 4


@pytest.mark.parametrize("flags", [1, 3])
def test_the_interval_covers_for_a_few_rows_of_rare_flags(flags):
    found = [fastmmd.kid(torch.rand(20, flags) < 0.04, torch.rand(300, flags) < 0.04) for _ in range(200)]
    assert sum(abs(value) > 1.96 * error for value, error in found) <= 12
