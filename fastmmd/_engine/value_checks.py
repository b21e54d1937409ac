"""Checks of a tensor's values that never make the host wait for a device."""

import math

import torch
from torch import Tensor

from .torch_compat import is_transformed


def can_sync(tensor: Tensor) -> bool:
    """Whether its values can be looked at without synchronising or breaking a graph."""
    return tensor.device.type == "cpu" and not (torch.compiler.is_compiling() or is_transformed())


def checked(tensor: Tensor, valid: Tensor, message: str) -> Tensor:
    """Raise unless `valid`; where a look would synchronise or break a graph, give NaN instead."""
    if not can_sync(tensor):
        return torch.where(valid, tensor, math.nan)
    if not valid.all():
        raise ValueError(f"{message}, got {tensor.detach()[~valid.expand_as(tensor)][0].item():g}")
    return tensor
