"""The scorecard, and the Inception Score."""

import numpy as np
import pytest
import torch

import fastmmd
from fastmmd._scoring.scorecard import error_of_difference, estimate_kid


def test_the_error_of_a_difference_is_its_spread():
    """The reference's rows cause most of each estimate's error, and little of their difference's."""
    differences, errors = [], []
    for _ in range(80):
        real = torch.randn(300, 4)
        first, second = (estimate_kid(0.9 * torch.randn(300, 4) + 0.4, real) for _ in range(2))
        differences.append((first.value - second.value).item())
        errors.append(error_of_difference(first, second))
    assert 0.8 < np.sqrt(np.mean(np.square(errors))) / np.std(differences) < 1.2


def test_a_card_holds_what_each_function_gives():
    train, real, samples = torch.randn(3, 200, 6)
    samples, sigma = 0.9 * samples[:150] + 0.2, fastmmd.median_sigma(real).item() / 2
    novelty = [fastmmd.nearest(rows, train).distances for rows in (samples, real)]
    card = fastmmd.scorecard(real, samples, train=train)
    assert card.scores() == pytest.approx(
        {
            "rows": 150,
            **dict(zip(("kid", "kid_stderr"), fastmmd.kid(samples, real), strict=True)),
            "frechet": fastmmd.frechet_distance(samples, real).item(),
            **fastmmd.precision_recall(real, samples)._asdict(),
            "mode_count": fastmmd.mode_count(samples, sigma=sigma).item(),
            "rrke": fastmmd.rrke(samples, real, sigma=sigma).item(),
            "mmd2": fastmmd.mmd2(samples, real, sigmas=sigma, unbiased=True).item(),
            "copies": (novelty[0] < novelty[1].flatten().kthvalue(3).values).double().mean().item(),
            "copying": False,
            "distance_ratio": (novelty[0].median() / novelty[1].median()).item(),
        }
    )
    assert torch.equal(card.nearest.distances, novelty[0])
    assert fastmmd.scorecard(real, samples).copies is None


def test_a_card_depends_on_no_earlier_one():
    real, first, second = torch.randn(3, 120, 4)
    scorer = fastmmd.Scorer(real)
    scorer(first, rows=40)
    assert scorer(second, rows=40) == fastmmd.scorecard(real, second, rows=40)
    assert scorer(second, rows=40).frechet != scorer(second).frechet
    assert scorer(second, rows=40).kid == scorer(second).kid


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (torch.zeros(1, 3), "two rows in samples"),
        (torch.zeros(9, 2), "reference has 3 features"),
        (torch.full((9, 3), torch.nan), "samples holds NaN"),
        (torch.full((9, 3), 1e120, dtype=torch.float64), "overflows"),
    ],
)
def test_bad_samples_are_named(samples, message):
    with pytest.raises(ValueError, match=message):
        fastmmd.scorecard(torch.randn(20, 3), samples)


def test_five_rows_have_no_precision():
    card = fastmmd.scorecard(np.arange(20.0), [1, 2, 3, 5, 8])
    assert card.precision is None and card.kid_stderr > 0


@pytest.mark.parametrize("splits", [1, 7, 10])
def test_the_inception_score_is_that_of_torch_fidelity(splits):
    metric, logits = pytest.importorskip("torch_fidelity.metric_isc"), 3 * torch.randn(203, 12)
    expected = metric.isc_features_to_metric(logits, splits, shuffle=False)
    assert fastmmd.inception_score(logits, splits=splits) == pytest.approx(tuple(expected.values()))


def test_a_seed_mixes_rows_that_are_sorted_by_class():
    logits = 1000 * torch.eye(10).repeat_interleave(300, 0)
    assert fastmmd.inception_score(logits) == pytest.approx((1, 0))
    assert fastmmd.inception_score(logits, seed=0).value == pytest.approx(10, rel=0.03)


def test_a_covariance_past_the_limit_leaves_the_other_scores(monkeypatch):
    monkeypatch.setattr("fastmmd._scoring.fidelity.COVARIANCE_ENTRIES", 15)
    card = fastmmd.scorecard(*torch.randn(2, 40, 4))
    assert card.frechet is None and "past the limit" in card.failures["frechet"] and card.mmd2 is not None
