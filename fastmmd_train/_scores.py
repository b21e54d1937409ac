"""Scores of a generated set against a real one, in any feature space."""

import math

import torch
from torch import Tensor

import fastmmd

NEIGHBOURS = 5
RRKE_ROWS = 10_000


def nearest(queries: Tensor, candidates: Tensor, count: int = 1) -> tuple[Tensor, Tensor]:
    """Distances and indices of each query's `count` nearest candidates, in bounded memory."""
    found = []
    for part in queries.flatten(1).split(2048):
        part = part.double()
        distances, indices = part.new_empty(len(part), 0), part.new_empty(len(part), 0, dtype=torch.int64)
        for first in range(0, len(candidates), 2048):
            block = candidates[first : first + 2048].flatten(1).to(part)
            numbers = torch.arange(first, first + len(block), device=part.device).expand(len(part), -1)
            distances, indices = (
                torch.cat([distances, torch.cdist(part, block)], 1),
                torch.cat([indices, numbers], 1),
            )
            distances, order = distances.topk(min(count, distances.shape[1]), largest=False)
            indices = indices.gather(1, order)
        found.append((distances, indices))
    return torch.cat([pair[0] for pair in found]), torch.cat([pair[1] for pair in found])


def manifold_scores(samples: Tensor, real: Tensor) -> dict[str, float]:
    """Precision and recall (Kynkäänniemi et al., 2019) and coverage (Naeem et al., 2020)."""
    sample_radii, real_radii = (nearest(rows, rows, NEIGHBOURS + 1)[0][:, -1] for rows in (samples, real))
    recalled, covered = real_radii.new_zeros(2, len(real), dtype=torch.bool)
    real, precise = real.double(), 0.0
    for part, radii in zip(samples.split(1024), sample_radii.split(1024), strict=True):
        distances = torch.cdist(part.double(), real)
        inside = distances <= real_radii
        precise += inside.any(1).sum().item()
        covered |= inside.any(0)
        recalled |= (distances <= radii[:, None]).any(0)
    return {
        "precision": precise / len(samples),
        "recall": recalled.double().mean().item(),
        "coverage": covered.double().mean().item(),
    }


def frechet_distance(a: Tensor, b: Tensor) -> float:
    """With C = FᵀF, tr √(C_a C_b) is the nuclear norm of F_a F_bᵀ: no matrix square root is needed."""
    means, factors = [], []
    for rows in (a.double(), b.double()):
        means.append(rows.mean(0))
        factor = (rows - means[-1]) / math.sqrt(len(rows) - 1)
        factors.append(torch.linalg.qr(factor, mode="r").R if len(factor) > factor.shape[1] else factor)
    spread = (
        sum(factor.square().sum() for factor in factors)
        - 2 * torch.linalg.svdvals(factors[0] @ factors[1].T).sum()
    )
    return ((means[0] - means[1]).square().sum() + spread).item()


def set_scores(samples: Tensor, real: Tensor, sigma: float) -> dict[str, float]:
    subsample = RRKE_ROWS if max(len(samples), len(real)) > RRKE_ROWS else None
    kid, manifold = fastmmd.kid(samples, real), manifold_scores(samples, real)
    return {
        "frechet": frechet_distance(samples, real),
        "kid": float(kid.value),
        "kid_stderr": float(kid.stderr),
        "recall": manifold["recall"],
        "mode_count": fastmmd.mode_count(samples, sigma=sigma).item(),
        "mmd2": fastmmd.mmd2(samples, real, sigmas=sigma, unbiased=True).item(),
        "rrke": fastmmd.rrke(samples, real, sigma=sigma, subsample=subsample).item(),
        **manifold,
    }


def inception_scores(samples: Tensor, real: Tensor) -> dict[str, float]:
    """torch-fidelity's Inception Score and FID, from rows of 2,048 features followed by logits."""
    from torch_fidelity import metric_fid, metric_isc

    score = metric_isc.isc_features_to_metric(samples[:, 2048:], splits=min(10, len(samples)))
    statistics = [metric_fid.fid_features_to_statistics(rows[:, :2048]) for rows in (samples, real)]
    return {
        "inception_score": score[metric_isc.KEY_METRIC_ISC_MEAN],
        "inception_score_std": score[metric_isc.KEY_METRIC_ISC_STD],
        "fid": metric_fid.fid_statistics_to_metric(*statistics, False)[metric_fid.KEY_METRIC_FID],
        **dict(
            zip(
                ("kid", "kid_stderr"), map(float, fastmmd.kid(samples[:, :2048], real[:, :2048])), strict=True
            )
        ),
    }
