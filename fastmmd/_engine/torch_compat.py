"""Every private name of torch that fastmmd uses, each with a public, slower fallback."""

import ctypes
import importlib
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _private(module: str, path: str, fallback: Any) -> Any:
    try:
        attribute = importlib.import_module(module)
        for name in path.split("."):
            attribute = getattr(attribute, name)
    except (ImportError, AttributeError):
        return fallback
    return attribute


def _functions_need_setup_context() -> bool:
    """They do under `torch.func`, and nowhere else."""
    try:
        _Probe.apply(torch.empty(0, device="cpu"))
    except RuntimeError:
        return True
    return False


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()


def _has_no_storage(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return True
    return False


def _in_dual_level() -> bool:
    try:
        with forward_ad.dual_level():
            return False
    except RuntimeError:  # Levels cannot be nested.
        return True


# Whether this runs under `torch.func`, where a tensor may stand for many.
is_transformed = _private("torch", "_C._are_functorch_transforms_active", _functions_need_setup_context)
# The fallback leaves modes to see the ops inside a primitive. Those that trace also wrap their tensors.
has_dispatch_mode = _private("torch", "_C._len_torch_dispatch_stack", lambda: False)
is_jit_tracing = _private("torch", "_C._get_tracing_state", lambda: torch.jit.is_tracing())
is_legacy_batched = _private("torch", "_C._functorch.is_legacy_batchedtensor", _has_no_storage)
unwrap_dead_wrappers = _private("torch._functorch.utils", "unwrap_dead_wrappers", lambda tensors: tensors)
keeps_graph = _private("torch", "_C._autograd._get_current_graph_task_keep_graph", lambda: True)
_set_forward_mode = _private("torch.autograd.forward_ad", "_set_fwd_grad_enabled", None)
_KNOWS_DUAL_LEVEL = hasattr(forward_ad, "_current_level")


def is_differentiated() -> bool:
    """Whether a derivative may be asked of what is computed now, without `requires_grad` showing it."""
    return (forward_ad._current_level >= 0 if _KNOWS_DUAL_LEVEL else _in_dual_level()) or is_transformed()


def requires_gradient(tensor: Tensor) -> bool:
    """Also inside `vmap`, which hides it."""
    if tensor.requires_grad or torch.compiler.is_compiling() or not is_transformed():
        return tensor.requires_grad
    inner = torch.func.debug_unwrap(tensor, recurse=False)
    return inner is not tensor and requires_gradient(inner)


def forward_mode_on() -> Any:
    """Torch turns it off inside a `jvp` rule, where an outer forward derivative would silently be zero."""
    if _set_forward_mode is None:  # Leaving inference mode turns every kind of derivative on.
        return torch.inference_mode(False)
    return _set_forward_mode(True)


def openmp_parallel() -> Any:
    """The entry to torch's own pool of threads, if it has one."""
    extension = _private("torch", "_C.__file__", None)
    return extension and getattr(ctypes.CDLL(extension), "GOMP_parallel", None)


def run_while_tracing(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without importing the compiler. If the mark is ever ignored,
    the only loss is a graph break where a warning is given."""
    function._dynamo_marked_constant = True
    return function
