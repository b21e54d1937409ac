"""Products of residuals on tensor cores: high·low + low·high + high·high in float16, summed in float32."""

import torch
from torch import Tensor

from ..anchors import Panel

TOP_EXPONENT = 14  # Rows are scaled to about this power of two, which keeps their low halves normal numbers.


def split(panel: Panel) -> Panel:
    """Adds the parts as [high, low, high, high], each padded to a length that tensor cores take."""
    residuals, norms = panel.residuals, panel.norms
    assert residuals is not None and norms is not None
    features = residuals.shape[2]
    if (scales := panel.scales) is None:
        exponents = (norms.clamp(1e-30, 1e30).log2_() / 2).ceil_() - TOP_EXPONENT
        scales = ((exponents.int() + 127) << 23).view(torch.float32)  # exactly a power of two
    parts = residuals.new_zeros(*norms.shape, 4, -(-features // 8) * 8, dtype=torch.float16)
    scaled = residuals / scales.unsqueeze(2)
    parts[:, :, 0, :features] = scaled
    parts[:, :, 1, :features] = scaled.sub_(parts[:, :, 0, :features])
    parts[:, :, 2:] = parts[:, :, :1].clone()
    return panel._replace(halves=parts, scales=scales)


def products(left: Panel, right: Panel) -> Tensor:
    """Before the scales. The small terms come first, while the sum has little to lose by rounding."""
    assert left.halves is not None and right.halves is not None
    return multiply(left.halves[:, :, :3].flatten(2), right.halves[:, :, 1:].flatten(2).mT)


def multiply(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cpu:  # under the interpreter
        return left.float() @ right.float()
    return torch.bmm(left, right, out_dtype=torch.float32)
