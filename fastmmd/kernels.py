"""Kernels. Each is Σ φ(rate · t) over its bandwidths, where t is a pair's squared distance or dot product."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._checks import check_count, check_positive

__all__ = [
    "Energy",
    "Gaussian",
    "Kernel",
    "Laplace",
    "Linear",
    "Matern",
    "Polynomial",
    "Radial",
    "RationalQuadratic",
]

Sigmas = float | Sequence[float] | np.ndarray | Tensor | str


class Kernel:
    """The base of all kernels, for type checks. For a kernel of your own, use `Radial`."""

    def _profile(self) -> "_Profile":
        raise NotImplementedError

    def _rate(self, features: int) -> float:
        """The factor of t; for a kernel with bandwidths, at σ = 1."""
        return 1.0


@dataclass(frozen=True)
class _WithBandwidths(Kernel):
    sigmas: Sigmas

    # The profile and the rates, if the bandwidths are plain numbers.
    _fixed: ClassVar[tuple["_Profile", tuple[float, ...]] | None] = None

    def __post_init__(self) -> None:
        sigmas = _checked_bandwidths("sigmas", self.sigmas)
        object.__setattr__(self, "sigmas", sigmas)
        each, rate = sigmas if type(sigmas) is tuple else (sigmas,), self._rate(1)
        if all([type(sigma) is float for sigma in each]):  # noqa: C419  A list is quicker.
            object.__setattr__(
                self, "_fixed", (self._profile(), tuple([rate / sigma / sigma for sigma in each]))
            )


@dataclass(frozen=True)
class Gaussian(_WithBandwidths):
    """Σ exp(−r² / 2σ²), for the Euclidean distance r.

    Args:
        sigmas: The bandwidths to sum over: a number, a sequence, a tensor, "median" or "ladder".

    Raises:
        ValueError: For a bandwidth that is not positive and finite.

    Example:
        >>> fastmmd.gram([1.0], [3.0], kernel=fastmmd.kernels.Gaussian(2.0))
        tensor([[0.6065]])
    """

    def _profile(self) -> "_Profile":
        return _Profile("gaussian")

    def _rate(self, features: int) -> float:
        return 0.5


@dataclass(frozen=True)
class Laplace(_WithBandwidths):
    """Σ exp(−r / σ), for the Euclidean distance r.

    Args:
        sigmas: The bandwidths to sum over: a number, a sequence, a tensor, "median" or "ladder".

    Raises:
        ValueError: For a bandwidth that is not positive and finite.

    Example:
        >>> fastmmd.gram([1.0], [3.0], kernel=fastmmd.kernels.Laplace(2.0))
        tensor([[0.3679]])
    """

    def _profile(self) -> "_Profile":
        return _Profile("laplace")


@dataclass(frozen=True)
class Matern(_WithBandwidths):
    """Σ (1 + s) exp(−s) for ν = 1.5, and Σ (1 + s + s²/3) exp(−s) for ν = 2.5, with s = √(2ν) r / σ.

    Args:
        sigmas: The bandwidths to sum over: a number, a sequence, a tensor, "median" or "ladder".
        nu: The smoothness, 1.5 or 2.5.

    Raises:
        ValueError: For a bandwidth that is not positive and finite, or another `nu`.

    Example:
        >>> fastmmd.gram([1.0], [3.0], kernel=fastmmd.kernels.Matern(2.0))
        tensor([[0.4834]])
    """

    nu: float = 1.5

    def __post_init__(self) -> None:
        if self.nu not in (1.5, 2.5):
            raise ValueError(f"nu must be 1.5 or 2.5, got {self.nu!r}; Laplace is the kernel for 0.5")
        super().__post_init__()

    def _profile(self) -> "_Profile":
        return _Profile("matern32" if self.nu == 1.5 else "matern52")

    def _rate(self, features: int) -> float:
        return 2 * float(self.nu)


@dataclass(frozen=True)
class RationalQuadratic(_WithBandwidths):
    """Σ (1 + r² / 2ασ²)^−α, for the Euclidean distance r.

    Args:
        sigmas: The bandwidths to sum over: a number, a sequence, a tensor, "median" or "ladder".
        alpha: The smaller, the heavier its tail; ½ gives the inverse multiquadric.

    Raises:
        ValueError: For a bandwidth that is not positive and finite, or such an `alpha`.

    Example:
        >>> fastmmd.gram([1.0], [3.0], kernel=fastmmd.kernels.RationalQuadratic(1.0))
        tensor([[0.3333]])
    """

    alpha: float = 1

    def __post_init__(self) -> None:
        check_positive("alpha", self.alpha)
        super().__post_init__()

    def _profile(self) -> "_Profile":
        return _Profile("rational", -float(self.alpha))

    def _rate(self, features: int) -> float:
        return 0.5 / float(self.alpha)


@dataclass(frozen=True)
class Energy(Kernel):
    """−r^power, for the Euclidean distance r. It has no bandwidth, and with it `mmd2` is the energy distance.

    Args:
        power: Above 0, and at most 2.

    Raises:
        ValueError: For another `power`, or as a `y_kernel` of `cmmd` or in a diversity score.

    Example:
        >>> fastmmd.gram([1.0], [3.0], kernel=fastmmd.kernels.Energy())
        tensor([[-2.]])
    """

    power: float = 1

    def __post_init__(self) -> None:
        if check_positive("power", self.power) > 2:
            raise ValueError(f"power must be at most 2, got {self.power}")

    def _profile(self) -> "_Profile":
        return _Profile("energy", float(self.power) / 2)


@dataclass(frozen=True)
class Polynomial(Kernel):
    """(γ a·b + coef0)^degree. The defaults are those of KID.

    Args:
        degree: A positive integer.
        gamma: Positive; by default one over the number of features.
        coef0: At least 0.

    Raises:
        ValueError: For a value outside these ranges.

    Example:
        >>> fastmmd.gram([1.0], [3.0], kernel=fastmmd.kernels.Polynomial())
        tensor([[64.]])
    """

    degree: int = 3
    gamma: float | None = None
    coef0: float = 1

    def __post_init__(self) -> None:
        check_count("degree", self.degree, least=1)
        if self.gamma is not None:
            check_positive("gamma", self.gamma)
        if self.coef0 != 0:
            check_positive("coef0, unless it is 0,", self.coef0)

    def _profile(self) -> "_Profile":
        return _Profile("polynomial", float(self.degree), float(self.coef0))

    def _rate(self, features: int) -> float:
        return 1 / features if self.gamma is None else float(self.gamma)


@dataclass(frozen=True)
class Linear(Kernel):
    """The dot product a·b.

    Example:
        >>> fastmmd.gram([1.0], [3.0], kernel=fastmmd.kernels.Linear())
        tensor([[3.]])
    """

    def _profile(self) -> "_Profile":
        return _Profile("polynomial", 1.0)


@dataclass(frozen=True)
class Radial(Kernel):
    """A kernel of your own: k(a, b) = profile(‖a − b‖²).

    It works wherever a kernel does, in linear memory. It is not fused, so it is slower than the
    others. Whether it is positive definite is up to you.

    Args:
        profile: An elementwise torch function. It is given float64 squared distances, on the data's device.
            Gradients reach the tensors that it closes over. It may have a cusp at 0, as `t.sqrt()` has.

    Raises:
        TypeError: If `profile` cannot be called. A result of another shape raises ValueError on use.

    Example:
        >>> scale = torch.tensor(2.0, requires_grad=True)
        >>> cauchy = fastmmd.kernels.Radial(lambda t: 1 / (1 + t / scale))
        >>> fastmmd.mmd2(torch.randn(50, 3), torch.randn(60, 3), kernel=cauchy).backward()
        >>> scale.grad is None
        False
    """

    profile: Callable[[Tensor], Tensor]

    def __post_init__(self) -> None:
        if not callable(self.profile):
            raise TypeError(f"profile must be a function of the squared distance, got {self.profile!r}")

    def _profile(self) -> Any:
        return _CustomProfile(self.profile)


def _checked_bandwidths(name: str, sigmas: Any) -> Any:
    """A checked number, tuple or name of a rule. Tensors are checked when they meet the data."""
    if type(sigmas) is float:
        return check_positive(name, sigmas)
    if isinstance(sigmas, np.ndarray) and sigmas.ndim < 2:
        sigmas = sigmas.tolist()  # As numbers they need no copy to the device.
    if isinstance(sigmas, str):
        if sigmas not in ("median", "ladder"):
            raise ValueError(f"{name} must be positive numbers, 'median' or 'ladder', got {sigmas!r}")
        return sigmas
    if isinstance(sigmas, Tensor | np.ndarray):
        return sigmas
    if not isinstance(sigmas, Sequence):
        return check_positive(name, sigmas)
    if not sigmas:
        raise ValueError(f"{name} is empty; it needs at least one bandwidth")
    return tuple(value if isinstance(value, Tensor) else check_positive(name, value) for value in sigmas)


class _Profile(NamedTuple):
    """A kernel without its rates, as plain data that can pass through a custom op."""

    formula: str
    exponent: float = 0.0
    offset: float = 0.0
    order: int = 0  # of the derivative in t
    squared: bool = False  # k² in place of k

    @property
    def radial(self) -> bool:
        return _FORMULAS[self.formula].radial

    @property
    def traits(self) -> "_Formula":
        return _FORMULAS[self.formula]

    @property
    def flat_below(self) -> float:
        return self.traits.flat_below / max(1.0, abs(self.exponent))

    def identity(self) -> "_Profile":
        """The profile whose value is t itself."""
        return _Profile("squared_distance") if self.radial else _Profile("polynomial", 1.0)

    def slope(self) -> "_Profile":
        return self._replace(order=self.order + 1)

    def terms(self, u: Tensor, order: int) -> "_Terms":
        return _FORMULAS[self.formula].derivative(self, u, order)

    def evaluate(self, t: Tensor, rates: Tensor, bandwidth_weights: Tensor | None = None) -> Tensor:
        """The kernel, or its derivative in t, for (batch, n, m) values of t."""
        if not self.squared:
            return self._mixture(t, rates, self.order, bandwidth_weights)
        if bandwidth_weights is not None:  # The squares are weighted, and not the terms that are squared.
            return sum(
                self.evaluate(t, rate) * factor[:, :, None]
                for rate, factor in zip(rates.split(1, 1), bandwidth_weights.split(1, 1), strict=True)
            )  # type: ignore[return-value]
        each = [self._mixture(t, rates, order, None) for order in range(self.order + 1)]
        leibniz = (math.comb(self.order, k) * each[k] * each[-1 - k] for k in range(len(each)))
        return functools.reduce(Tensor.add_, leibniz)

    def _mixture(self, t: Tensor, rates: Tensor, order: int, bandwidth_weights: Tensor | None) -> Tensor:
        def term(index: int) -> Tensor:
            rate = rates[:, index, None, None].to(t.dtype)
            values, decay = self.terms(t * rate, order)
            if decay is not None:
                decayed = torch.threshold_(decay.neg_(), -_flush_exponent(t.dtype), -math.inf).exp_()
                values = decayed.mul_(values) if isinstance(values, Tensor) or values != 1 else decayed
            if order:
                values *= rate**order
            return (
                values if bandwidth_weights is None else values.mul_(bandwidth_weights[:, index, None, None])
            )

        total = functools.reduce(Tensor.add_, map(term, range(rates.shape[1])))
        if order and self.radial:  # A cusp adds nothing to a derivative.
            total.masked_fill_((t == 0) & ~total.isfinite(), 0)
        return total


class _CustomProfile(NamedTuple):
    """Stands in for a `_Profile`. No route knows it, so it is applied to tiles of squared distances."""

    function: Callable[[Tensor], Tensor]
    squared: bool = False
    radial: bool = True

    @property
    def traits(self) -> "_Formula":
        return _FORMULAS["energy"]  # which assumes neither a bound nor a finite slope

    def identity(self) -> _Profile:
        return _Profile("squared_distance")

    def evaluate(self, t: Tensor, rates: Tensor) -> Tensor:
        """The function never sees a zero that has a derivative, as a cusp would make that NaN."""
        step = 1e-8 * t.detach().double().mean().nan_to_num(0, 0, 0).clamp(min=1e-30)
        values = self.function(torch.where(t == 0, step, t.double()))
        if not isinstance(values, Tensor) or values.shape != t.shape:
            raise ValueError(
                f"profile must be elementwise, but turned a tensor of shape {tuple(t.shape)} into "
                f"{getattr(values, 'shape', values)}"
            )
        at_zero, one_step, two_steps = self.function(torch.stack([0 * step + 1e-100, step, 2 * step]))
        # A smooth profile's slope at zero matters to the second derivatives of equal rows.
        slope, other = (one_step - at_zero) / step, (two_steps - at_zero) / (2 * step)
        slope = torch.where((slope - other).abs() < 0.01 * slope.abs(), 2 * slope - other, 0).detach()
        values = torch.where(t == 0, at_zero + slope * t, values)
        return (values.square() if self.squared else values).to(t.dtype)


_Terms = tuple[Any, Tensor | None]  # (factor, decay): the value is factor · exp(−decay)


def _flush_exponent(dtype: torch.dtype) -> float:
    """Values under exp(−this) become 0, as their products could be subnormal numbers, which are slow."""
    return 60.0 if dtype == torch.float32 else 600.0


def _power(base: Tensor, exponent: float, order: int, sign: int = 1) -> _Terms:
    factor = sign * math.prod(exponent - step for step in range(order))
    return factor * base ** (exponent - order) if factor else base * 0, None


def _rational(profile: _Profile, u: Tensor, order: int) -> _Terms:
    factor = math.prod(profile.exponent - step for step in range(order))
    return factor, (order - profile.exponent) * u.log1p()


def _decaying(*coefficients: float) -> Callable[[_Profile, Tensor, int], _Terms]:
    """exp(−r) · Σ cᵢ rⁱ with r = √u. Each derivative in u is another such sum, with lower powers."""

    def derivative(profile: _Profile, u: Tensor, order: int) -> _Terms:
        powers = dict(enumerate(coefficients))
        for _ in range(order):
            lower = range(min(powers) - 2, max(powers))
            powers = {i: ((i + 2) * powers.get(i + 2, 0) - powers.get(i + 1, 0)) / 2 for i in lower}
        r = u.sqrt().clamp(max=1e15)
        return sum(c * r**i for i, c in powers.items() if abs(c) > 1e-12), r

    return derivative


class _Formula(NamedTuple):
    derivative: Callable[[_Profile, Tensor, int], _Terms]  # φ at u, or its derivative of any order
    radial: bool = True  # t is the squared distance, not the dot product
    bounded: bool = True  # φ falls from 1 at u = 0
    smooth: bool = True  # φ has a finite slope at u = 0
    flat_below: float = 0.0  # the u under which the trapezoid rule gives φ(u) − φ(0) to within 3e-9


_FORMULAS = {
    "squared_distance": _Formula(lambda profile, u, order: _power(u, 1, order), bounded=False),
    "gaussian": _Formula(lambda profile, u, order: ((-1) ** order, u), flat_below=2e-3),
    "laplace": _Formula(_decaying(1), smooth=False),
    "matern32": _Formula(_decaying(1, 1), flat_below=1e-5),
    "matern52": _Formula(_decaying(1, 1, 1 / 3), flat_below=2e-3),
    "rational": _Formula(_rational, flat_below=1e-3),
    "energy": _Formula(
        lambda profile, u, order: _power(u, profile.exponent, order, sign=-1),
        bounded=False,
        smooth=False,
    ),
    "polynomial": _Formula(
        lambda profile, u, order: _power(u + profile.offset, profile.exponent, order),
        radial=False,
        bounded=False,
    ),
}
