"""torchmetrics metrics (the `metrics` extra) that give the whole set's value, however it was batched.

MMD is no mean over batches, so the metrics keep every row until `compute`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from . import _diversity, _mmd, _ops
from ._bandwidths import PAPER_SIGMAS, Sigmas, to_gammas
from ._inputs import Array, as_tensor, check_options, constant_rows, sample_sets

try:
    from torchmetrics import Metric
    from torchmetrics.utilities import dim_zero_cat
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'fastmmd.metrics needs torchmetrics: pip install ".[metrics]" in the checkout'
    ) from error

__all__ = ["MMD", "ModeCount"]


def _kept(name: str, batch: Array) -> Tensor:
    """A flat copy, since the caller may reuse its buffer."""
    rows = as_tensor(name, batch).detach()
    return rows.reshape(len(rows), math.prod(rows.shape[1:])).clone()


def _joined(name: str, state: Any) -> Tensor:
    if len(state) == 0:
        raise ValueError(f"{name} has no rows yet; call update before compute")
    return dim_zero_cat(state)


class MMD(Metric):
    """MMD² between all rows given as `a` and all given as `b`.

    With a fixed `reference` in place of `b`, the reference's own term is computed once and survives `reset`.
    `sigmas="median"` or `"ladder"` then comes from the reference alone, so that values stay comparable.
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    reference: Tensor | None

    def __init__(
        self,
        reference: Array | None = None,
        *,
        sigmas: Sigmas = PAPER_SIGMAS,
        unbiased: bool = False,
        backend: str = "auto",
        precision: str = "float32",
        **metric_options: Any,
    ) -> None:
        super().__init__(**metric_options)
        self.sigmas, self.unbiased, self._options = sigmas, unbiased, check_options(backend, precision)
        self.register_buffer(
            "reference", None if reference is None else _kept("reference", reference), persistent=False
        )
        self._reference_terms: tuple[Tensor, Tensor] | None = None
        self.add_state("a", default=[], dist_reduce_fx="cat")
        if reference is None:
            self.add_state("b", default=[], dist_reduce_fx="cat")

    def update(self, a: Array | None = None, b: Array | None = None) -> None:
        if b is not None and self.reference is not None:
            raise ValueError("b was given, but this metric compares a with its fixed reference")
        for name, batch in (("a", a), ("b", b)):
            if batch is not None:
                getattr(self, name).append(_kept(name, batch))

    def compute(self) -> Tensor:
        a, options, unbiased = _joined("a", self.a), self._options, self.unbiased
        if self.reference is None:
            b = _joined("b", self.b)
            return _mmd.mmd2(
                a,
                b,
                sigmas=self.sigmas,
                unbiased=unbiased,
                backend=options.backend,
                precision=options.precision,
            )
        sets, layout = sample_sets(0, a=a, reference=self.reference)
        a, reference = sets

        def term(left: Tensor, right: Tensor | None, gammas: Tensor, pairs: float) -> Tensor:
            ones = constant_rows((1.0, 1.0, 1.0), left)
            return (
                _ops.pair_sum(left, right, gammas, ones, options, cross_only=True, self_pairs=not unbiased)
                / pairs
            )

        if self._reference_terms is None:
            gammas = to_gammas("sigmas", self.sigmas, [reference], options)
            pairs = _mmd.pair_count("reference", reference.shape[1], unbiased)
            self._reference_terms = gammas, term(reference, None, gammas, pairs)
        gammas, fixed = (tensor.to(a.device) for tensor in self._reference_terms)
        within = term(a, None, gammas, _mmd.pair_count("a", a.shape[1], unbiased))
        total = within + fixed - 2 * term(a, reference, gammas, a.shape[1] * reference.shape[1])
        return _mmd.mmd_result(total, layout, unbiased, per_sigma=False)


class ModeCount(Metric):
    """`fastmmd.mode_count` of all rows given."""

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    rows: list[Tensor]

    def __init__(
        self, *, sigma: Sigmas, backend: str = "auto", precision: str = "float32", **metric_options: Any
    ) -> None:
        super().__init__(**metric_options)
        self.sigma, self._options = sigma, check_options(backend, precision)
        self.add_state("rows", default=[], dist_reduce_fx="cat")

    def update(self, a: Array) -> None:
        self.rows.append(_kept("a", a))

    @torch.no_grad()
    def compute(self) -> Tensor:
        backend, precision = self._options
        return _diversity.mode_count(
            _joined("a", self.rows), sigma=self.sigma, backend=backend, precision=precision
        )
