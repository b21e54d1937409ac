"""torchmetrics metrics (the `metrics` extra) that give the whole set's value, however it was batched.

MMD is no mean over batches, so the metrics keep every row until `compute`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._engine.ops import BoundKernel, pair_sum
from ._inputs import Array, as_tensor, check_options, sample_sets
from ._statistics.bandwidths import PAPER_KERNEL, bind, chosen_kernel
from ._statistics.diversity import mode_count
from ._statistics.estimates import Estimate, kid
from ._statistics.mmd import check_two_rows, mmd2, without_negative_rounding
from .kernels import Kernel, Sigmas

try:
    from torchmetrics import Metric
    from torchmetrics.utilities import dim_zero_cat
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'fastmmd.metrics needs torchmetrics: pip install ".[metrics]" in the checkout'
    ) from error

__all__ = ["KID", "MMD", "ModeCount"]


def _kept(name: str, batch: Array) -> Tensor:
    """A flat copy, since the caller may reuse its buffer."""
    rows = as_tensor(name, batch).detach()
    if rows.ndim == 0:
        raise ValueError(f"{name} is a single number, but needs a sample axis")
    return rows.reshape(len(rows), math.prod(rows.shape[1:])).clone()


class _RowMetric(Metric):
    """Keeps rows exactly as they were given, whatever becomes of the model around it."""

    is_differentiable = False
    full_state_update = False
    reference: Tensor | None

    def __init__(
        self, names: str, reference: Array | None, backend: str, precision: str, **metric_options: Any
    ) -> None:
        super().__init__(**metric_options)
        self._options, self._names, self._in_batch = check_options(backend, precision), names.split(), False
        self.register_buffer(
            "reference", None if reference is None else _kept("reference", reference), persistent=False
        )
        for name in self._names:
            self.add_state(name, default=[], dist_reduce_fx="cat")

    def _add(self, **batches: Array | None) -> None:
        """A batch that is refused leaves the state as it was."""
        kept = {name: _kept(name, batch) for name, batch in batches.items() if batch is not None}
        for name, rows in kept.items():
            self._features = (
                getattr(self, "_features", None)
                or (rows if self.reference is None else self.reference).shape[1]
            )
            if rows.shape[1] != self._features:
                raise ValueError(
                    f"{name} has {rows.shape[1]} features but this metric's rows have {self._features}"
                )
        for name, rows in kept.items():
            getattr(self, name).append(rows)

    def _rows(self, name: str) -> Tensor:
        state = getattr(self, name)
        if len(state) == 0 or len(rows := dim_zero_cat(state)) == 0:
            raise ValueError(f"{name} has no rows yet; call update before compute")
        return rows

    def _score(self) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def compute(self) -> Tensor:
        try:
            return self._score()
        except ValueError:
            if not self._in_batch:
                raise
            return self._undefined()  # such as one row for an unbiased estimate

    def _undefined(self) -> Any:
        return torch.full((), math.nan, device=self.device)

    def forward(self, *batches: Any, **named: Any) -> Any:
        """Adds the batch, and returns its own value: NaN if it is too small to have one."""
        held = {name: list(getattr(self, name)) for name in self._names}
        attributes = dict(vars(self))
        self._in_batch = True
        try:
            return super().forward(*batches, **named)
        except BaseException:  # torchmetrics sets the state aside while it scores the batch.
            vars(self).update(attributes | held)
            raise
        finally:
            self._in_batch = False

    def reset(self) -> None:
        super().reset()
        if not self._in_batch:
            self._features = None

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Any = "") -> torch.nn.Module:
        def moved(tensor: Tensor) -> Tensor:
            return tensor.to(fn(tensor.new_empty(0)).device)

        return super()._apply(moved, exclude_state)

    def _sync_dist(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        """Every rank must send rows of one width and type, also a rank that has none."""
        if dist.is_available() and dist.is_initialized():
            group = process_group or self.process_group
            held = {name: dim_zero_cat(state) for name in self._names if len(state := getattr(self, name))}
            reports: list[Any] = [None] * dist.get_world_size(group)
            dist.all_gather_object(
                reports, {name: (r.shape[1], r.dtype) for name, r in held.items()}, group=group
            )
            for name in self._names:
                kinds = {report[name] for report in reports if name in report} or {(1, torch.float32)}
                if len({width for width, _ in kinds}) > 1:
                    raise ValueError(
                        f"the ranks' rows of {name} differ in their features: {sorted(w for w, _ in kinds)}"
                    )
                width, dtype = next(iter(kinds))
                rows = held.get(name, torch.empty(0, width, device=self.device))
                setattr(self, name, [rows.to(self.device, dtype if len(kinds) == 1 else torch.float64)])
        super()._sync_dist(dist_sync_fn, process_group)


class MMD(_RowMetric):
    """MMD² between all rows given as `a` and all given as `b`.

    With a fixed `reference` in place of `b`, the reference's own term is computed once and survives `reset`.
    `sigmas="median"` or `"ladder"` then comes from the reference alone, so that values stay comparable.
    """

    higher_is_better = False

    def __init__(
        self,
        reference: Array | None = None,
        *,
        sigmas: Sigmas | None = None,
        kernel: Kernel | None = None,
        unbiased: bool = False,
        backend: str = "auto",
        precision: str = "float32",
        **metric_options: Any,
    ) -> None:
        super().__init__("a b" if reference is None else "a", reference, backend, precision, **metric_options)
        chosen_kernel("sigmas", sigmas, kernel, PAPER_KERNEL)
        self.sigmas = PAPER_KERNEL.sigmas if sigmas is None and kernel is None else sigmas
        self.kernel, self.unbiased = kernel, unbiased
        self._reference_term: tuple[BoundKernel, Tensor] | None = None

    def update(self, a: Array | None = None, b: Array | None = None) -> None:
        if b is not None and self.reference is not None:
            raise ValueError("b was given, but this metric compares a with its fixed reference")
        self._add(a=a, b=b)

    def _score(self) -> Tensor:
        a, options, unbiased = self._rows("a"), self._options, self.unbiased
        kernel = chosen_kernel("sigmas", self.sigmas, self.kernel, None)
        if self.reference is None:
            return mmd2(a, self._rows("b"), kernel=kernel, unbiased=unbiased, **options._asdict())
        (a, reference), layout = sample_sets(0, a=a, reference=self.reference.to(a.device))
        if unbiased:
            check_two_rows("unbiased=True", a=a, reference=reference)

        def mean(bound: BoundKernel, left: Tensor, right: Tensor) -> Tensor:
            blocks = "own" if left is right else "cross"
            return pair_sum(bound, left, right, options, blocks, average=True, self_pairs=not unbiased)

        if self._reference_term is None:
            bound = bind(kernel, [reference], options)
            self._reference_term = bound, mean(bound, reference, reference)
        bound, fixed = self._reference_term
        bound = bound._replace(rates=bound.rates.to(a.device))
        total = mean(bound, a, a) + fixed.to(a.device) - 2 * mean(bound, a, reference)
        return layout.restore(total if unbiased else without_negative_rounding(total))


class KID(_RowMetric):
    """`fastmmd.kid`, with its error, of all features given as `a` against `b` or a fixed `reference`."""

    higher_is_better = False

    def __init__(
        self,
        reference: Array | None = None,
        *,
        backend: str = "auto",
        precision: str = "float32",
        **metric_options: Any,
    ) -> None:
        super().__init__("a b" if reference is None else "a", reference, backend, precision, **metric_options)

    update = MMD.update

    def _score(self) -> Any:
        a = self._rows("a")
        found = kid(
            a,
            self._rows("b") if self.reference is None else self.reference.to(a.device),
            **self._options._asdict(),
        )
        return Estimate(*(torch.tensor(number, device=self.device) for number in found))  # type: ignore[arg-type]

    def _undefined(self) -> Any:
        return Estimate(*[super()._undefined()] * 2)


class ModeCount(_RowMetric):
    """`fastmmd.mode_count` of all rows given."""

    higher_is_better = True

    def __init__(
        self,
        *,
        sigma: Sigmas | None = None,
        kernel: Kernel | None = None,
        backend: str = "auto",
        precision: str = "float32",
        **metric_options: Any,
    ) -> None:
        super().__init__("rows", None, backend, precision, **metric_options)
        chosen_kernel("sigma", sigma, kernel, None)
        self.sigma, self.kernel = sigma, kernel

    def update(self, a: Array) -> None:
        self._add(rows=a)

    def _score(self) -> Tensor:
        return mode_count(self._rows("rows"), sigma=self.sigma, kernel=self.kernel, **self._options._asdict())
