"""HSIC and CKA.

HSIC is the inner product of the two sides' centred gram matrices. In either side it is a pair sum, whose
weights are the other side's centred gram, so its gradient comes from a route's own sweep, under the one
guard. Every gram is centred before it is multiplied, as a sum of uncentred products would cancel to nothing.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import plans
from .derivatives import planned
from .fallback import robust_centre
from .operands import DependenceInputs, flat, flat_inputs
from .ops import AnyKernel, BoundKernel, LazyKernel, is_plain, matrix, multiply, resolved
from .primitive import Tensors, is_eager, is_plain_backward, scaled
from .recompute import summed
from .task import LINEAR, Options, Task, spans, tile_pairs
from .tiles import tile_side
from .torch_compat import is_differentiated

# From this many rows to a feature, float64 covariances take a GPU less time than a sweep of the pairs.
COVARIANCE_ROWS = 32
LEAST_COVARIANCE_ROWS = 4096


def dependence(
    kernels: Sequence[AnyKernel],
    sets: Sequence[Tensor],
    unbiased: bool,
    normalised: bool,
    options: Options,
    batch_dims: int,
) -> Tensor:
    """The HSIC of paired sets of one type, or with `normalised` their CKA, of the batch's shape."""
    (x, y), (kernel, y_kernel), early = sets, kernels, torch.is_grad_enabled()
    task = Task(
        kernel.profile,
        options,
        blocks="own",
        rule=kernel.rule,
        batch_dims=batch_dims,
        self_pairs=not unbiased,
        float32_total=x.dtype is torch.float32,
        grad_a=early and x.requires_grad,
        grad_b=early and y.requires_grad,
        y_profile=y_kernel.profile,
        y_rule=y_kernel.rule,
        normalised=normalised,
    )
    inputs = x, y, kernel.rates, y_kernel.rates
    by_route = is_plain(kernel) and is_plain(y_kernel)
    if not x.is_cpu and x.shape[batch_dims] > LEAST_COVARIANCE_ROWS:
        by_route = by_route and not _suits_covariances(task, x, y, COVARIANCE_ROWS)
    if by_route and is_eager(inputs):
        return DEPENDENCE.eagerly(task, inputs)
    sets, task = [flat(rows, batch_dims) for rows in sets], task._replace(rule="", y_rule="", batch_dims=1)
    bound = [resolved(each, [rows], options) for each, rows in zip(kernels, sets, strict=True)]
    if by_route and not is_differentiated():
        total = DEPENDENCE(task, (*sets, bound[0].rates, bound[1].rates))
    else:
        total = _by_definition(task, bound, sets)
    return total.reshape(x.shape[:batch_dims])


def _suits_covariances(task: Task, x: Tensor, y: Tensor, rows_per_feature: int) -> bool:
    features = max(math.prod(rows.shape[task.batch_dims + 1 :]) for rows in (x, y))
    linear = task.profile == LINEAR and task.y_profile == LINEAR
    return linear and task.self_pairs and x.shape[task.batch_dims] > rows_per_feature * features


def _by_definition(task: Task, kernels: Sequence[BoundKernel], sets: Sequence[Tensor]) -> Tensor:
    """In float64, with derivatives of every order."""
    if _suits_covariances(task, sets[0], sets[1], 1):
        inner = _inner_by_covariances(task, kernels, sets)
    else:
        inner = _CentredGrams(task, kernels, sets).inner
    return inner[0] / _divisor(task, inner, sets[0].shape[1])


def _divisor(task: Task, inner: Tensor, n: int) -> Any:
    return inner[1].sqrt() * inner[2].sqrt() if task.normalised else n * (n if task.self_pairs else n - 3)


def _sides_to_multiply(task: Task) -> list[tuple[int, int]]:
    return [(0, 1), (0, 0), (1, 1)] if task.normalised else [(0, 1)]


def _inner_by_covariances(task: Task, kernels: Sequence[BoundKernel], sets: Sequence[Tensor]) -> Tensor:
    """With linear kernels, the inner product of two centred grams is the squared norm of a covariance."""
    moved = [rows.double() - robust_centre(rows.detach()) for rows in sets]
    centred = [
        (rows - rows.mean(1, keepdim=True)) * kernel.rates.sqrt().unsqueeze(2)
        for rows, kernel in zip(moved, kernels, strict=True)
    ]
    covariances = [multiply(centred[i].mT, centred[j], task.options) for i, j in _sides_to_multiply(task)]
    return torch.stack([covariance.square().sum((1, 2)) for covariance in covariances])


class _CentredGrams:
    """Both sides' grams, by float64 tiles. Centring takes away an entry's row and column effects.

    `inner` holds their inner products. The effects come in two levels, of which the second is what rounding
    left in the sums of the rows.
    """

    def __init__(self, task: Task, kernels: Sequence[BoundKernel], sets: Sequence[Tensor]) -> None:
        self.task, self.n, self.learned = task, sets[0].shape[1], [kernel.learned for kernel in kernels]
        self.profiles = [kernel.profile for kernel in kernels]
        self.tensors = [
            # HSIC ignores a linear side's offset, which would cost the gram matrix its digits.
            rows.double() - robust_centre(rows.detach()) if profile == LINEAR else rows.double()
            for rows, profile in zip(sets, self.profiles, strict=True)
        ] + [kernel.rates for kernel in kernels]
        pieces = spans(self.n, tile_side(self.tensors[0]))
        self.tiles = list(tile_pairs(pieces, pieces, True))
        for _ in range(2):
            row_sums, self.inner = summed(self._sums, self.tiles, self.profiles, *self.tensors)
            self.tensors = [*self.tensors, self._effects(row_sums)]

    def tile(self, profiles: Sequence[Any], tile: tuple[slice, slice], *tensors: Tensor) -> Tensor:
        """(2, batch, rows, columns)"""
        rows, columns = tile

        def gram_of(side: int) -> Tensor:
            z, kernel = tensors[side], BoundKernel(profiles[side], tensors[2 + side], self.learned[side])
            return matrix(kernel, z[:, rows], None if rows == columns else z[:, columns], self.task.options)

        grams = torch.stack([gram_of(0), gram_of(1)])
        for effects in tensors[4:]:
            grams = grams - effects[:, :, rows, None] - effects[:, :, None, columns]
        return grams.triu(1) + grams.tril(-1) if rows == columns and not self.task.self_pairs else grams

    def _sums(
        self, profiles: Sequence[Any], tile: tuple[slice, slice], *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        (rows, columns), grams, pad = tile, self.tile(profiles, tile, *tensors), torch.nn.functional.pad
        row_sums = pad(grams.sum(3), (rows.start, self.n - rows.stop))
        inner = torch.stack([(grams[i] * grams[j]).sum((1, 2)) for i, j in _sides_to_multiply(self.task)])
        if rows == columns:
            return row_sums, inner
        return row_sums + pad(grams.sum(2), (columns.start, self.n - columns.stop)), 2 * inner

    def _effects(self, row_sums: Tensor) -> Tensor:
        left_out = 0 if self.task.self_pairs else 1
        half_total = row_sums.sum(2, keepdim=True) / (2 * (self.n - left_out))
        return (row_sums - half_total) / (self.n - 2 * left_out)


def _bound_kernels(task: Task, inputs: Sequence[Tensor]) -> list[BoundKernel]:
    return [BoundKernel(task.profile, inputs[2]), BoundKernel(task.y_profile, inputs[3])]


def _by_tiles(task: Task, given: Tensors) -> Tensors:
    """The value and its gradients where no route has them whole: a pair sum for each tile."""
    flat_task, inputs = flat_inputs(task, given)
    for side, each in enumerate(task.sides()):
        if each.rule:
            spread = LazyKernel(each.profile, (1.0,), each.rule)
            inputs[2 + side] = inputs[2 + side] * resolved(spread, [inputs[side]], task.options).rates
    grams = _CentredGrams(flat_task, _bound_kernels(task, inputs), inputs[:2])
    inner, divisor = grams.inner, _divisor(task, grams.inner, grams.n)
    gradients = [
        torch.zeros_like(rows) if wanted else None
        for rows, wanted in zip(grams.tensors, (task.grad_a, task.grad_b), strict=False)
    ]
    for rows, columns in grams.tiles if task.grad_a or task.grad_b else ():
        centred = grams.tile(grams.profiles, (rows, columns), *grams.tensors)
        for side, gradient in enumerate(gradients):
            if gradient is None:
                continue
            weights, z = centred[1 - side], grams.tensors[side]
            if task.normalised:
                weights = weights - (inner[0] / inner[1 + side])[:, None, None] * centred[side]
            across = rows != columns
            of_tile = flat_task.sides()[side]._replace(
                blocks="cross" if across else "own", rule="", y_rule="", grad_b=across
            )
            found = plans.run("pair_sum", of_tile, (z[:, rows], z[:, columns], inputs[2 + side], weights))
            gradient[:, rows].add_(found[1], alpha=1 + across)
            if across:
                gradient[:, columns].add_(found[2], alpha=2)
    factor = divisor[:, None, None] if task.normalised else divisor
    return (
        (inner[0] / divisor).to(given[0].dtype).view(given[0].shape[: task.batch_dims]).clone(),
        *(
            g if g is None else (g / factor).to(z.dtype).reshape(z.shape).contiguous()
            for g, z in zip(gradients, given, strict=False)
        ),
        *(rates if rule else None for rates, rule in zip(inputs[2:], (task.rule, task.y_rule), strict=True)),
    )


def _compute(task: Task, inputs: Tensors) -> Tensors:
    return plans.run("dependence", task, inputs) or _by_tiles(task, inputs)


def _vjp(
    task: Task, inputs: DependenceInputs, extras: Tensors, upstream: Tensor, needs: DependenceInputs
) -> Tensors:
    if is_plain_backward():
        formed = zip(extras, (task.grad_a, task.grad_b), strict=False)
        return *(scaled(gradient, upstream) if wanted else None for gradient, wanted in formed), None, None
    rates = extras[2] if task.rule else inputs.rates, extras[3] if task.y_rule else inputs.y_rates
    with torch.enable_grad():
        sets = [rows.view_as(rows) for rows in inputs[:2]]  # so that one tensor given twice has two gradients
        value = _by_definition(task, _bound_kernels(task, (*sets, *rates)), sets).to(upstream.dtype)
    wanted = [rows for rows, needed in zip(sets, needs, strict=False) if needed]
    gradients = iter(torch.autograd.grad(value, wanted, upstream, create_graph=True))
    return *(next(gradients) if needed else None for needed in needs[:2]), None, None


# It needs no forward rule, as every transform takes the definition.
DEPENDENCE = planned("dependence", 5, _vjp, None, _compute)
