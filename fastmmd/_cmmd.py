from typing import Any

import torch
from torch import Tensor

from . import _ops
from ._bandwidths import PAPER_SIGMAS, Sigmas, to_gammas
from ._inputs import (
    Array,
    Layout,
    Options,
    as_tensor,
    check_beside,
    check_dense,
    check_options,
    check_positive,
    constant_rows,
    for_backend,
    sample_sets,
    weights_for,
)

SOLVE_ROWS = 8192
SOLVE_ENTRIES = 1 << 28
CMMD_SCALES = (1.0, 1.0, -2.0)


def cmmd(
    x: Array,
    y: Array | None,
    x_gen: Array,
    y_gen: Array | None = None,
    *,
    sigmas: Sigmas = PAPER_SIGMAS,
    y_sigmas: Sigmas = 1.0,
    ridge: float = 0.01,
    weights: Array | None = None,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """Squared conditional MMD between the pairs (x, y) and (x_gen, y_gen); `y_gen` defaults to `y`.

    With shared conditions it is Σ W ∘ (L_xx + L_x′x′ − 2 L_xx′), and `weights=cmmd_weights(y)` skips the
    solve; `y` may then be None. A 1-D integer or boolean `y` holds class labels, which need no solve and
    linear memory. Other conditions may have up to 8,192 rows.
    """
    options = check_options(backend, precision)
    sets, layout = sample_sets(batch_dims, x=x, x_gen=as_tensor("x_gen", x_gen))
    weighing = pair_weights(sets, layout, y, y_gen, y_sigmas, ridge, weights, options)
    gammas = to_gammas("sigmas", sigmas, sets, options)
    total = _ops.pair_sum(sets[0], sets[1], gammas, constant_rows(CMMD_SCALES, sets[0]), options, **weighing)
    return layout.restore(total)


def cmmd_weights(
    y: Array,
    *,
    y_sigmas: Sigmas = 1.0,
    ridge: float = 0.01,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """Pair weights W = (K + λI)⁻¹ K (K + λI)⁻¹, where K is the gram matrix of `y`.

    W depends on the conditions alone: with fixed mini-batches, compute it once and pass it to `cmmd`.
    It is always solved in float64, for up to 8,192 rows.
    """
    options, ridge = check_options(backend, precision), check_positive("ridge", ridge)
    y = as_tensor("y", y)
    (conditions,), layout = sample_sets(batch_dims, y=y)
    rows = conditions.shape[1]
    _check_solve("y", conditions)
    if _holds_labels(y, batch_dims):
        labels = _label_rows(y)
        same = labels.unsqueeze(2) == labels.unsqueeze(1)
        weights = same / (_class_sizes(labels) + ridge).square().unsqueeze(2)
    else:
        conditions = conditions.double()
        weights = _ops.ridge_weights(
            conditions, to_gammas("y_sigmas", y_sigmas, [conditions], options), ridge, options
        )
    return layout.restore(weights, rows, rows)


def pair_weights(
    sets: list[Tensor],
    layout: Layout,
    y: Array | None,
    y_gen: Array | None,
    y_sigmas: Sigmas,
    ridge: float,
    weights: Array | None,
    options: Options,
) -> dict[str, Any]:
    """How CMMD weighs each pair of samples, as keyword arguments of the pair sum."""
    ridge, batch_dims = check_positive("ridge", ridge), len(layout.batch_shape)
    n, m = sets[0].shape[1], sets[1].shape[1]
    if y_gen is None and n != m:
        raise ValueError(
            f"x has {n} rows but x_gen has {m}; with shared conditions they must match, or pass y_gen"
        )
    if weights is not None:
        if y_gen is not None:
            raise ValueError("weights holds W for shared conditions, so y_gen must be None")
        if y is not None:
            _conditions("y", y, "x", n, layout)
        return {"dense": weights_for("weights", weights, "x", layout, n, n)}

    y = _conditions("y", y, "x", n, layout)
    y_gen = None if y_gen is None else _conditions("y_gen", y_gen, "x_gen", m, layout)
    if y_gen is not None and _holds_labels(y, batch_dims) != _holds_labels(y_gen, batch_dims):
        raise TypeError(
            f"y is {y.dtype} {tuple(y.shape)} but y_gen is {y_gen.dtype} {tuple(y_gen.shape)}; "
            "both must be class labels, or neither"
        )
    if _holds_labels(y, batch_dims):
        groups = _label_rows(y), _label_rows(y if y_gen is None else y_gen)
        first, second = (1 / (_class_sizes(labels) + ridge) for labels in groups)
        return {"groups": groups, "row_weights": (first, second)}

    conditions, _ = sample_sets(batch_dims, y=y, y_gen=y_gen)
    for name, rows in zip(("y", "y_gen"), conditions, strict=False):
        _check_solve(name, rows)
    conditions = [rows.double() for rows in conditions]
    gammas = to_gammas("y_sigmas", y_sigmas, conditions, options)
    own = [_ops.ridge_weights(rows, gammas, ridge, options) for rows in conditions]
    if y_gen is None:
        return {"dense": own[0]}
    real, generated = conditions
    half = _ops.ridge_solve(generated, _ops.gram(generated, real, gammas, options), gammas, ridge, options)
    return {"dense": _ops.ridge_solve(real, half.mT, gammas, ridge, options), "own_dense": (own[0], own[1])}


def _conditions(name: str, value: Any, owner: str, rows: int, layout: Layout) -> Tensor:
    tensor, axis = as_tensor(name, value), len(layout.batch_shape)
    check_beside(name, tensor, owner, layout.device, layout.batch_shape)
    if tensor.ndim <= axis or tensor.shape[axis] != rows:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, "
            f"but needs one row for each of the {rows} rows of {owner}"
        )
    return tensor


def _holds_labels(y: Tensor, batch_dims: int) -> bool:
    return y.ndim == batch_dims + 1 and not y.is_floating_point()


def _label_rows(y: Tensor) -> Tensor:
    return for_backend(y).long().reshape(-1, y.shape[-1]).contiguous()


def _class_sizes(labels: Tensor) -> Tensor:
    """For each row, the size of its class. Unlike `unique`, sorting does not synchronise."""
    ordered = labels.sort(1).values
    return (torch.searchsorted(ordered, labels, right=True) - torch.searchsorted(ordered, labels)).double()


def _check_solve(name: str, conditions: Tensor) -> None:
    problems, rows = conditions.shape[:2]
    if rows > SOLVE_ROWS:
        raise ValueError(
            f"{name} has {rows:,} rows, past the limit of {SOLVE_ROWS:,} for a dense W; use mini-batches"
        )
    check_dense(f"W for {name}", problems * rows * rows, "pass fewer batches at a time", SOLVE_ENTRIES)
