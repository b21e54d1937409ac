"""The pair sum of one small problem on CPU, where the cost of each call is much of the time.

Both sets form one tile. Torch takes the products and exponentials; the rest goes through NumPy views,
whose calls cost a fraction of torch's.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ..interface import BLOCK_SIDES, LOG2_E, PairSum, PairSumResult, cancellation_limit, robust_centre
from .distances import CROWDED_SHARE, NEAR_FLOAT32, NEAR_FLOAT64, exact_distances, redo_pairs
from .mixture import FLUSH_EXPONENT, is_negligible
from .products import product

MOST_ROWS = 320  # of both sets together
GLANCE = 2048  # numbers that are enough for a first look at the rows or their gradient
FLUSH_EXPONENTS = {torch.float32: FLUSH_EXPONENT, torch.float64: 900.0}


def suits(task: PairSum) -> bool:
    a, b = task.sets
    return (
        a.is_cpu
        and a.shape[1] + b.shape[1] <= MOST_ROWS
        and len(task.blocks) == 3
        and not (task.per_sigma or task.moment)
    )


@np.errstate(all="ignore")
def few_rows_sum(task: PairSum, problem: int, dtype: torch.dtype) -> PairSumResult | None:
    """The result, with self-pairs, or None if `dtype` was not enough."""
    a, b = task.sets[0][problem], task.sets[1][problem]
    n = a.shape[0]
    rows, sides = _pooled_around_origin(a, b, dtype), (slice(0, n), slice(n, None))
    distances, norms = _expansion(rows, n)
    if not norms.max() < 1e30:
        return None
    near = distances <= (NEAR_FLOAT32 if dtype == torch.float32 else NEAR_FLOAT64[a.dtype]) * norms[:, None]
    if near_count := np.count_nonzero(near):
        if near_count <= CROWDED_SHARE * near.size:
            _redo(distances, near, torch.cat((a, b)))
        elif dtype == torch.float32:
            return None
        else:
            distances = exact_distances(original := torch.cat((a, b)), original).numpy()
            _diagonal(distances)[:] = math.inf

    values, coefficients = terms = _mixtures(task, problem, distances)
    _diagonal(values)[:] = task.gammas.shape[1] * task.self_pairs
    sums, scales = np.empty((1, 3, 1)), task.scales.tolist()[problem]
    for block, (left, right) in enumerate(BLOCK_SIDES):
        both = terms[:, sides[left], sides[right]]
        if task.dense is not None:
            both *= task.dense[block].numpy()[problem]
        elif task.row_weights is not None:
            both *= np.asarray(task.weights(block, problem, slice(None), slice(None)))
        sums[0, block] = np.add.reduce(both[0], None, np.float64)
        both[1] *= 2 * scales[block]
    gradients: list[Tensor | None] = [None, None]
    if not any(task.wanted):
        return PairSumResult(torch.from_numpy(sums), gradients)

    coefficients[sides[::-1]] = 0
    for side, own in enumerate(sides):
        if task.wanted[side]:
            pulls = np.add(coefficients[own], coefficients[:, own].T, order="C")
            if near_count:
                pulls[distances[own] == 0] = 0  # equal rows pull with exactly no force
            mass = np.add.reduce(np.abs(pulls), 1).astype(np.float64)
            # With the negated row sums on its diagonal, C z is the whole gradient Σ_j C_ij (z_j − z_i).
            _diagonal(pulls, own.start)[:] = -np.add.reduce(pulls, 1, np.float64)
            gradient = product(torch.from_numpy(pulls), rows)
            if dtype == torch.float32 and task.precision != "tf32":
                least = cancellation_limit(len(norms)) ** 2 * np.dot(mass * mass, norms[own])
                if not _squares_reach(gradient, least):
                    return None
            gradients[side] = gradient.to(a.dtype).unsqueeze(0)
    return PairSumResult(torch.from_numpy(sums), gradients)


def _diagonal(matrix: np.ndarray, first_column: int = 0) -> np.ndarray:
    """A writable view, for a contiguous matrix."""
    return matrix.reshape(-1)[first_column :: matrix.shape[1] + 1]


def _squares_reach(gradient: Tensor, least: float) -> bool:
    part = gradient.numpy().reshape(-1)[:GLANCE]
    return least <= np.dot(part, part) < math.inf or least <= torch.linalg.vector_norm(gradient).item() ** 2


def _pooled_around_origin(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """Both sets, centred unless a glance shows that the origin is amid the data already."""
    rows = torch.cat((a, b))
    if dtype == torch.float32:
        thinned = rows.numpy()[:, :: 1 + 3 * rows.shape[1] // GLANCE]
        first, last = thinned[:3], thinned[-3:]
        if 2 * np.vdot(first, last) <= np.vdot(last, last):
            return rows
    return rows.to(dtype).sub_(robust_centre(a))


def _expansion(rows: Tensor, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Squared distances, infinite for self-pairs, and squared norms. The first `n` rows are one set."""
    a = rows[:n]
    top, bottom = product(a, a.T).numpy(), product(rows[n:], rows.T).numpy()
    distances = np.empty((bottom.shape[1],) * 2, bottom.dtype)
    distances[:n, :n], distances[:n, n:], distances[n:] = top, bottom[:, :n].T, bottom
    diagonal = _diagonal(distances)
    norms = diagonal.copy()
    distances *= -2
    distances += norms
    distances += norms[:, None]
    diagonal[:] = math.inf
    return distances, norms


def _redo(distances: np.ndarray, near: np.ndarray, rows: Tensor) -> None:
    pairs = np.argwhere(np.triu(near | near.T))
    redo_pairs(torch.from_numpy(distances), torch.from_numpy(pairs), rows, rows)
    distances[pairs[:, 1], pairs[:, 0]] = distances[pairs[:, 0], pairs[:, 1]]


def _mixtures(task: PairSum, problem: int, distances: np.ndarray) -> np.ndarray:
    """Σ k and Σ γ k over the bandwidths, stacked."""
    flat = torch.from_numpy(distances.reshape(1, -1))
    flush, nearest = FLUSH_EXPONENTS[flat.dtype], float(distances.min())
    gammas = task.gammas.tolist()[problem]
    widest, may_drop = min(gammas), task.mix is None and flat.dtype == torch.float32
    kept = [
        (1, slope, -gamma * LOG2_E)
        for gamma, slope in zip(gammas, task.slopes.tolist()[problem], strict=True)
        if not (gamma * LOG2_E * nearest > flush or (may_drop and is_negligible(gamma, widest, nearest)))
    ]
    factors = np.array(kept, distances.dtype).reshape(-1, 3).T
    values = torch.threshold_(torch.from_numpy(factors[2, :, None]) * flat, -flush, -math.inf).exp2_()
    return torch.mm(torch.from_numpy(factors[:2]), values).numpy().reshape(2, *distances.shape)
