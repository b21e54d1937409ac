"""Small pieces of work that each take one route, with what they should give."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import PAPER_SIGMAS, cmmd, cmmd_weights, hsic, mmd2, reference
from ..kernels import Energy, Gaussian, Kernel

Results = tuple[Tensor, ...]
DATA = ("plain", "clusters", "close")  # The last two need the anchors, the repair and the float64 redo.


class Trial(NamedTuple):
    label: str
    ours: Callable[[], Results]
    eager: Callable[[], Results]
    exact: Callable[[], Results]
    gradient_bound: float = 1e-4
    pair_weight: float = 1.0

    def error(self) -> float:
        """The worst error, as a share of its bound."""
        (value, *gradients), (truth, *true_gradients) = (
            [t.double().cpu() for t in f()] for f in (self.ours, self.exact)
        )
        bound = 1e-5 * truth.norm() if truth.ndim else 3e-5 * truth.abs() + 3e-7 * self.pair_weight
        shares = [
            (g - t).norm() / t.norm() / self.gradient_bound
            for g, t in zip(gradients, true_gradients, strict=True)
        ]
        return torch.stack([(value - truth).norm() / bound, *shares]).nan_to_num(torch.inf).max().item()


def _differentiated(function: Callable[[Tensor], Tensor], rows: Tensor) -> Callable[[], Results]:
    def work() -> Results:
        value = function(leaf := rows.detach().requires_grad_())
        return value.detach(), *torch.autograd.grad(value, leaf)

    return work


def _textbook(a: Tensor, b: Tensor, sigmas: tuple[float, ...] = PAPER_SIGMAS) -> Tensor:
    distances = (a.square().sum(-1, keepdim=True) + b.square().sum(-1).unsqueeze(-2) - 2 * a @ b.mT).clamp(
        min=0
    )
    return sum((distances * (-0.5 / sigma**2)).clamp(min=-50).exp() for sigma in sigmas)  # type: ignore[return-value]


def _discrepancies(a: Tensor, b: Tensor) -> Tensor:
    return _textbook(a, a) + _textbook(b, b) - 2 * _textbook(a, b)


def _sets(rows: int, features: int, data: str, device: torch.device) -> tuple[Tensor, Tensor]:
    a, b = torch.randn(2, rows, features, generator=torch.Generator().manual_seed(rows), device="cpu")
    if data == "clusters":
        a[::3], b[::4] = a[::3] + 1e3, b[::4] + 1e3
        b[1] = a[1] + 1e-2
    return a.to(device), (a + 1e-4 * b if data == "close" else b + 0.1).to(device)


def loss(
    rows: int,
    features: int,
    device: torch.device,
    backend: str,
    data: str = "plain",
    kernel: Kernel | None = None,
    dtype: torch.dtype = torch.float32,
) -> Trial:
    a, b = (part.to(dtype) for part in _sets(rows, features, data, device))
    chosen = kernel or Gaussian(PAPER_SIGMAS)
    large = rows * rows * features > 1 << 25
    # On plain data, the textbook formula is good enough in float64, and far quicker than direct differences.
    exact = (
        (lambda z: _discrepancies(a.double(), z).mean())
        if large
        else partial(reference.mmd2, a, kernel=chosen)
    )
    return Trial(
        f"mmd2, {rows} × {features}",
        _differentiated(partial(mmd2, a, kernel=chosen, backend=backend), b),
        _differentiated(lambda z: _discrepancies(a, z).mean(), b),
        _differentiated(exact, b.double()),
        1e-3 if data == "close" else 1e-4,
        torch.cdist(a, b).mean().item() if isinstance(chosen, Energy) else 1.0,
    )


def diagonal(rows: int, features: int, device: torch.device, backend: str) -> Trial:
    a, b = _sets(rows, features, "plain", device)
    weights = torch.eye(rows, device=device)
    return Trial(
        f"cmmd, diagonal W, {rows} × {features}",
        _differentiated(lambda z: cmmd(a, None, z, weights=weights, backend=backend), b),
        _differentiated(lambda z: (weights * _discrepancies(a, z)).sum(), b),
        _differentiated(lambda z: _discrepancies(a.double(), z).trace(), b.double()),
        pair_weight=rows,
    )


def conditional(features: int, device: torch.device, backend: str) -> Trial:
    """The paper's call, with conditions that give a dense W."""
    (x, x_gen), y = _sets(64, features, "plain", device), _sets(64, 3, "plain", device)[0]
    return Trial(
        f"cmmd, 64 × {features}",
        _differentiated(lambda z: cmmd(x, y, z, ridge=0.02, backend=backend), x_gen),
        _differentiated(lambda z: (_textbook_weights(y, 0.02).float() * _discrepancies(x, z)).sum(), x_gen),
        _differentiated(lambda z: reference.cmmd(x, y, z, ridge=0.02), x_gen.double()),
        pair_weight=_textbook_weights(y, 0.02).abs().sum().item(),
    )


def _textbook_weights(y: Tensor, ridge: float) -> Tensor:
    gram = _textbook(y.double(), y.double(), (1.0,))
    factor = torch.linalg.cholesky_ex(gram + ridge * torch.eye(64, dtype=gram.dtype, device=y.device))[0]
    return torch.cholesky_solve(torch.cholesky_solve(gram, factor).mT, factor)


def solve(systems: int, device: torch.device, backend: str) -> Trial:
    y = _sets(systems * 64, 3, "plain", device)[0].view(systems, 64, 3)

    def eager() -> Results:
        return (_textbook_weights(y, 0.01),)

    return Trial(
        f"cmmd_weights, {systems} × 64",
        lambda: (cmmd_weights(y, batch_dims=1, backend=backend),),
        eager,
        eager,
    )


def dependence(device: torch.device, backend: str) -> Trial:
    x, y = _sets(140, 20, "plain", device)
    kernel = Gaussian(6.0)
    ours = _differentiated(lambda z: hsic(x, z, kernel=kernel, y_kernel=kernel, backend=backend), y)
    exact = _differentiated(lambda z: reference.hsic(x, z, kernel=kernel, y_kernel=kernel), y.double())
    return Trial("hsic, 140 × 20", ours, exact, exact, pair_weight=1e-2)


def for_route(route: str, device: torch.device, large: bool) -> list[Trial]:
    """Trials of accuracy. The last is the one to time."""
    family, _, kind = route.partition("-")
    how: dict[str, Any] = {"device": device, "backend": "triton" if family == "triton" else "torch"}
    features = {"few-rows": 300, "direct": 3, "fused": 100, "tiled": 300}.get(kind, 20)
    rows = 60 if kind == "few-rows" else 150
    dtype = torch.float64 if kind == "float64" else torch.float32
    each = [loss(rows, features, **how, data=data, dtype=dtype) for data in DATA]
    each.append(loss(rows, features, **how, data="clusters", kernel=Energy(), dtype=dtype))
    if kind in ("", "few-rows"):
        each += [diagonal(64, 300, **how), solve(2, **how)]
    if kind in ("", "fused"):
        each.append(dependence(**how))
    if kind == "few-rows":
        each.append(conditional(3072 if large else 300, **how))
    elif large:
        each.append(loss(4096 if family == "triton" else 1024, features if kind else 128, **how, dtype=dtype))
    return each
