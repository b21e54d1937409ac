"""Runs a primitive on the backend that the caller named, or on the best one."""

import importlib
import warnings
from collections.abc import Callable
from typing import TypeVar, cast

import torch

from .backends import torch as torch_backend
from .backends.interface import Backend

Result = TypeVar("Result")

_unusable_devices: set[torch.device] = set()


def run(name: str, device: torch.device, primitive: Callable[[Backend], Result]) -> Result:
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return run(name, device, primitive)
    if name == "triton":
        return _on_triton(device, primitive)
    if name == "auto" and _prefers_triton(device) and device not in _unusable_devices:
        try:
            return _on_triton(device, primitive)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's compiler, assembler and launcher share no error type.
            _unusable_devices.add(device)
            warnings.warn(
                f"fastmmd cannot run its Triton kernels on {device} and uses the slower torch backend "
                f"from here on. {type(error).__name__}: {error}",
                RuntimeWarning,
                stacklevel=2,
            )
    return primitive(torch_backend)


def _prefers_triton(device: torch.device) -> bool:
    return device.type == "cuda"


def _on_triton(device: torch.device, primitive: Callable[[Backend], Result]) -> Result:
    try:
        backend = importlib.import_module("fastmmd.backends.triton")
    except ImportError as error:
        raise ImportError(f"backend='triton' needs the triton package: {error}") from error
    if device.type == "cuda":
        with torch.cuda.device(device):
            return primitive(cast(Backend, backend))
    if not backend.INTERPRETED:
        raise ValueError(
            f"backend='triton' needs CUDA tensors, got tensors on {device}; use backend='torch', "
            "or set TRITON_INTERPRET=1 before Triton is imported to run the kernels slowly on CPU"
        )
    return primitive(cast(Backend, backend))
