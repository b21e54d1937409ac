"""The pair sum of one small problem on CPU, where the cost of each call is much of the time.

Both sets form one tile. Torch takes the products and exponentials; the rest goes through NumPy views,
whose calls cost a fraction of torch's.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ..interface import AB, BLOCK_SIDES, LOG2_E, PairSum, PairSumResult, cancellation_limit, robust_centre
from .distances import CROWDED_SHARE, NEAR_FLOAT32, NEAR_FLOAT64, exact_distances, redo_pairs
from .mixture import FLUSH_EXPONENT
from .products import add_product, product

MOST_ROWS = 320  # of both sets together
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
    sets, sides = _around_origin(a, b, dtype), (slice(0, a.shape[0]), slice(a.shape[0], None))
    distances, norms = _expansion(sets, sides)
    if not norms.max() < 1e30:
        return None
    near = distances <= (NEAR_FLOAT32 if dtype == torch.float32 else NEAR_FLOAT64[a.dtype]) * norms[:, None]
    if near_count := np.count_nonzero(near):
        if near_count <= CROWDED_SHARE * near.size:
            _redo(distances, near, torch.cat((a, b)))
        elif dtype == torch.float32:
            return None
        else:
            distances = exact_distances(rows := torch.cat((a, b)), rows).numpy()
            np.fill_diagonal(distances, math.inf)

    values, coefficients = terms = _mixtures(task, problem, distances)
    np.fill_diagonal(values, task.gammas.shape[1] * task.self_pairs)
    sums, scales = np.empty((1, 3, 1)), task.scales.tolist()[problem]
    for block, (left, right) in enumerate(BLOCK_SIDES):
        both = terms[:, sides[left], sides[right]]
        if task.dense is not None:
            both *= task.dense[block].numpy()[problem]
        elif (weights := task.weights(block, problem, slice(None), slice(None))) is not None:
            both *= weights.numpy()
        sums[0, block] = both[0].sum(dtype=np.float64)
        both[1] *= 2 * scales[block]
    if not any(task.wanted):
        return PairSumResult(torch.from_numpy(sums), [None, None])

    coefficients[sides[::-1]] = 0
    coefficients = coefficients + coefficients.T
    if near_count:
        coefficients[distances == 0] = 0  # equal rows pull with exactly no force
    sizes = np.square(np.abs(coefficients).sum(1), dtype=np.float64) * norms
    # With the negated row sums on its diagonal, C z is the whole gradient Σ_j C_ij (z_j − z_i).
    np.fill_diagonal(coefficients, -coefficients.sum(1, dtype=np.float64))
    gradients: list[Tensor | None] = [None, None]
    for side, own in enumerate(sides):
        if task.wanted[side]:
            gradient = product(torch.from_numpy(coefficients[own, sides[0]]), sets[0])
            add_product(gradient, torch.from_numpy(coefficients[own, sides[1]]), sets[1], 1.0)
            if dtype == torch.float32 and task.precision != "tf32":
                least = cancellation_limit(len(norms)) * math.sqrt(sizes[own].sum())
                # Part of the gradient is usually large enough to settle it.
                if not any(
                    torch.linalg.vector_norm(part).item() >= least for part in (gradient[:4], gradient)
                ):
                    return None
            gradients[side] = gradient.to(a.dtype).unsqueeze(0)
    return PairSumResult(torch.from_numpy(sums), gradients)


def _around_origin(a: Tensor, b: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Centred copies, unless a few rows show that the origin is amid the data already."""
    if dtype == torch.float32:
        first, last = a.numpy()[:3], a.numpy()[-3:]
        if np.square(first - last).sum() >= np.square(first).sum():
            return a, b
    centre = robust_centre(a).to(dtype)
    return a - centre, b - centre


def _expansion(sets: tuple[Tensor, Tensor], sides: tuple[slice, slice]) -> tuple[np.ndarray, np.ndarray]:
    """Squared distances, infinite for self-pairs, and squared norms."""
    blocks = [product(sets[left], sets[right].T).numpy() for left, right in BLOCK_SIDES]
    distances = np.empty((sum(blocks[AB].shape),) * 2, blocks[AB].dtype)
    for block, (left, right) in zip(blocks, BLOCK_SIDES, strict=True):
        distances[sides[left], sides[right]] = block
    distances[sides[::-1]] = blocks[AB].T
    norms = distances.diagonal().copy()
    distances *= -2
    distances += norms
    distances += norms[:, None]
    np.fill_diagonal(distances, math.inf)
    return distances, norms


def _redo(distances: np.ndarray, near: np.ndarray, rows: Tensor) -> None:
    pairs = np.argwhere(np.triu(near | near.T))
    redo_pairs(torch.from_numpy(distances), torch.from_numpy(pairs), rows, rows)
    distances[pairs[:, 1], pairs[:, 0]] = distances[pairs[:, 0], pairs[:, 1]]


def _mixtures(task: PairSum, problem: int, distances: np.ndarray) -> np.ndarray:
    """Σ k and Σ γ k over the bandwidths, stacked."""
    flat = torch.from_numpy(distances.reshape(1, -1))
    flush, nearest = FLUSH_EXPONENTS[flat.dtype], float(distances.min())
    kept = [
        (1, slope, -gamma * LOG2_E)
        for gamma, slope in zip(task.gammas.tolist()[problem], task.slopes.tolist()[problem], strict=True)
        if not gamma * LOG2_E * nearest > flush
    ]
    factors = np.array(kept, distances.dtype).reshape(-1, 3).T
    values = torch.threshold_(torch.from_numpy(factors[2, :, None]) * flat, -flush, -math.inf).exp2_()
    return torch.mm(torch.from_numpy(factors[:2]), values).numpy().reshape(2, *distances.shape)
