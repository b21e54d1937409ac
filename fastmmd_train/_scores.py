"""Scores of a generated set against a real one, in any feature space."""

from torch import Tensor

import fastmmd

RRKE_ROWS = 10_000


def set_scores(samples: Tensor, real: Tensor, sigma: float) -> dict[str, float]:
    subsample = RRKE_ROWS if max(len(samples), len(real)) > RRKE_ROWS else None
    kid = fastmmd.kid(samples, real)
    neighbours = min(5, len(samples) - 1, len(real) - 1)
    manifold = fastmmd.precision_recall(real, samples, neighbours=neighbours)
    return {
        "frechet": fastmmd.frechet_distance(samples, real).item(),
        "kid": float(kid.value),
        "kid_stderr": float(kid.stderr),
        "recall": manifold.recall,
        "mode_count": fastmmd.mode_count(samples, sigma=sigma).item(),
        "mmd2": fastmmd.mmd2(samples, real, sigmas=sigma, unbiased=True).item(),
        "rrke": fastmmd.rrke(samples, real, sigma=sigma, subsample=subsample).item(),
        "precision": manifold.precision,
        "coverage": manifold.coverage,
    }


def inception_scores(samples: Tensor, real: Tensor) -> dict[str, float]:
    """torch-fidelity's Inception Score and FID, from rows of 2,048 features followed by logits."""
    from torch_fidelity import metric_fid, metric_isc

    score = metric_isc.isc_features_to_metric(samples[:, 2048:], splits=min(10, len(samples)))
    kid = fastmmd.kid(samples[:, :2048], real[:, :2048])
    statistics = [metric_fid.fid_features_to_statistics(rows[:, :2048]) for rows in (samples, real)]
    return {
        "inception_score": score[metric_isc.KEY_METRIC_ISC_MEAN],
        "inception_score_std": score[metric_isc.KEY_METRIC_ISC_STD],
        "fid": metric_fid.fid_statistics_to_metric(*statistics, False)[metric_fid.KEY_METRIC_FID],
        "kid": kid.value,
        "kid_stderr": kid.stderr,
    }
