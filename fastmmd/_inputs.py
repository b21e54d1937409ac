"""Validation and shaping, once, at the door."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._checks import check_count
from ._engine.operands import flat
from ._engine.task import Options
from ._frames import frame_values, is_frame, with_matched_columns

Array = Tensor | np.ndarray | Sequence[Any]
Seed = int | torch.Generator | None

_WIDE = (torch.float64, torch.int32, torch.int64, torch.uint32, torch.uint64)  # float32 would round these


_DEFAULTS = Options()


def check_options(backend: str, precision: str) -> Options:
    if backend == "auto" and precision == "float32":
        return _DEFAULTS
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', got {backend!r}")
    if precision not in ("float32", "tf32"):
        raise ValueError(f"precision must be 'float32' or 'tf32', got {precision!r}")
    return Options(backend, precision)


class Layout(NamedTuple):
    """What the caller's inputs imply for the result."""

    batch_shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def restore(self, result: Tensor, *shape: int) -> Tensor:
        batch_shape, dtype, device = self
        if result.shape != (shape := (*batch_shape, *shape)):
            result = result.reshape(shape)
        return result if result.dtype is dtype and result.device == device else result.to(device, dtype)


def as_tensor(name: str, value: Array) -> Tensor:
    if not isinstance(value, Tensor) and is_frame(value):
        value = frame_values(name, value)
    if isinstance(value, list | tuple):
        try:
            parsed = torch.tensor(value)
            value = torch.tensor(value, dtype=torch.float64) if parsed.is_floating_point() else parsed
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be a tensor or an array of numbers: {error}") from error
    if isinstance(value, np.ndarray):
        if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
            raise ValueError(f"{name} is a masked array with masked entries; drop those rows, or fill them")
        if value.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold real numbers, got dtype {value.dtype}")
        native = np.dtype(np.float64) if value.dtype.itemsize > 8 else value.dtype.newbyteorder("=")
        shareable = value.flags.writeable and value.dtype == native
        shareable = shareable and all(step >= 0 and step % native.itemsize == 0 for step in value.strides)
        value = torch.from_numpy(value if shareable else np.array(value, dtype=native, order="C"))
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor or a NumPy array, got {type(value).__name__}")
    if value.is_complex() or value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor of real numbers, got {value.dtype}, {value.layout}")
    return value


def for_backend(tensor: Tensor) -> Tensor:
    """Apple's GPUs have no float64, so their tensors are worked on by the CPU."""
    return tensor.cpu() if tensor.is_mps else tensor


def sample_sets(batch_dims: int, **named: Array) -> tuple[list[Tensor], Layout]:
    """The sets as (batch, rows, D) tensors of one floating type."""
    sets, layout = unflattened_sets(batch_dims, **named)
    return [flat(rows, batch_dims) for rows in sets], layout


def unflattened_sets(batch_dims: int, **named: Array) -> tuple[list[Tensor], Layout]:
    """The sets as (*batch, rows, *features) tensors of one floating type. A loss takes them so, as each view
    would cost it a node of autograd's."""
    given: list[Any] = list(named.values())
    if (
        len(given) < 3
        and type(batch_dims) is int
        and (layout := _usual_layout(given[0], given[-1], batch_dims))
    ):
        return given, layout
    check_count("batch_dims", batch_dims, least=0)
    if not all(isinstance(value, Tensor) for value in given):
        named = with_matched_columns(named)
    tensors = {name: as_tensor(name, value) for name, value in named.items()}
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        shape = tuple(tensor.shape)
        if tensor.ndim <= batch_dims:
            raise ValueError(
                f"{name} has shape {shape}, but needs a sample axis after batch_dims={batch_dims}"
            )
        if tensor.numel() == 0:
            raise ValueError(
                f"{name} is empty, with shape {shape}; it needs at least one row and one feature"
            )
        check_beside(name, tensor, first_name, first.device, first.shape[:batch_dims])
        features, expected = (math.prod(t.shape[batch_dims + 1 :]) for t in (tensor, first))
        if features != expected:
            raise ValueError(
                f"{name} has {features} features (shape {shape}) but {first_name} has {expected} "
                f"(shape {tuple(first.shape)}); they must match"
            )
    return working_sets(batch_dims, list(named.values()), list(tensors.values()))


def working_sets(
    batch_dims: int, given: Sequence[Array], tensors: Sequence[Tensor]
) -> tuple[list[Tensor], Layout]:
    """The checked `tensors` of what was `given`, in the one floating type that they are worked in."""
    first = tensors[0]
    if first.dtype is tensors[-1].dtype is torch.float32 and len(tensors) < 3 and not first.is_mps:
        return list(tensors), Layout(first.shape[:batch_dims], torch.float32, first.device)
    # Python floats keep their digits, but do not ask for a float64 result.
    typed = [z.dtype for value, z in zip(given, tensors, strict=True) if not isinstance(value, list | tuple)]
    dtype = torch.float64 if torch.float64 in typed else torch.float32
    working = torch.float64 if any(tensor.dtype in _WIDE for tensor in tensors) else torch.float32
    layout = Layout(first.shape[:batch_dims], dtype, first.device)
    return [for_backend(tensor).to(working) for tensor in tensors], layout


def one_or_two_sets(batch_dims: int, a: Array, b: Array | None) -> tuple[list[Tensor], Layout]:
    return sample_sets(batch_dims, a=a) if b is None else sample_sets(batch_dims, a=a, b=b)


def _usual_layout(a: Any, b: Any, batch_dims: int) -> Layout | None:
    """Of two matching float32 tensors, found quickly: a small loss takes less time than the full checks."""
    if not (type(a) is type(b) is Tensor and a.dtype is b.dtype is torch.float32):
        return None
    shape, other, device, rows = a.shape, b.shape, a.device, batch_dims + 1
    if shape != other and (
        len(other) < rows or shape[:batch_dims] != other[:batch_dims] or shape[rows:] != other[rows:]
    ):
        return None
    if not 0 <= batch_dims < len(shape) or 0 in shape or 0 in other or device != b.device or a.is_mps:
        return None
    dense = a.layout is b.layout is torch.strided
    return Layout(shape[:batch_dims] if batch_dims else (), torch.float32, device) if dense else None


def check_beside(
    name: str, tensor: Tensor, other: str, device: torch.device, batch_shape: tuple[int, ...]
) -> None:
    if tensor.device != device:
        raise ValueError(
            f"{name} is on device {tensor.device} but {other} is on {device}; move them to one device"
        )
    if tensor.shape[: len(batch_shape)] != batch_shape:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but must start with the batch shape of {other}, "
            f"{tuple(batch_shape)}"
        )


def weights_for(name: str, value: Array, owner: str, layout: Layout, *shape: int) -> Tensor:
    """Weights as (batch, *shape); without batch axes they serve every problem."""
    tensor = as_tensor(name, value)
    check_beside(name, tensor, owner, layout.device, ())
    full = (*layout.batch_shape, *shape)
    if tuple(tensor.shape) != full and tuple(tensor.shape) != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but the rows of {owner} call for {full}")
    tensor = for_backend(tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.double())
    return tensor.expand(full).reshape(-1, *shape) if layout.batch_shape else tensor.unsqueeze(0)


def random_source(seed: Any) -> torch.Generator | None:
    """None stands for torch's global generator."""
    if seed is None:
        return None
    if isinstance(seed, torch.Generator):
        if seed.device.type == "cpu":
            return seed
        # Draws are made on the CPU, so another device's generator gives the seed.
        seed = int(torch.randint(1 << 62, (), generator=seed, device=seed.device))
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an integer or a torch.Generator, got {seed!r}")
    check_count("seed", seed, least=-(1 << 63))
    return torch.Generator().manual_seed(int(seed))


def shuffled(count: int, source: torch.Generator | None) -> Tensor:
    return torch.randperm(count, generator=source, device="cpu")


def check_finite(**named: Tensor) -> None:
    for name, tensor in named.items():
        if not all(math.isfinite(extreme) for extreme in tensor.detach().aminmax()):
            raise ValueError(f"{name} holds NaN or infinity; it must be finite")
