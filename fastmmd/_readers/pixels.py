"""The layout and the range of values of an array of images."""

import torch
from torch import Tensor

from .._inputs import as_tensor, check_finite

RANGES = {
    **{"unit": (0, 1), "signed": (-1, 1), "byte": (0, 255)},
    **{f"{bits}bit": (0, 2**bits - 1) for bits in (10, 12, 14, 16)},
}
LAYOUTS = {"nchw": 1, "nhwc": 3}  # the axis of the channels
OVERSHOOT = 0.1  # of the top of a range; a generator's output strays a little past its ends


def as_images(
    array: Tensor, name: str = "images", *, layout: str | None = None, value_range: str | None = None
) -> Tensor:
    """An array of images in any usual layout and range, as uint8.

    Args:
        array: Of shape N×H×W, N×H×W×C or N×C×H×W.
        name: What errors call it.
        layout: "nhwc" or "nchw"; by default, read from the shape.
        value_range: "unit" for 0 to 1, "signed" for −1 to 1, "byte" for 0 to 255, or "10bit" to "16bit"; by
            default, read from the values.

    Returns:
        uint8 N×H×W×C images with 1 or 3 channels.

    Raises:
        ValueError: If the array holds no images, or leaves its layout or range open.

    Example:
        >>> fastmmd.data.as_images(torch.rand(2, 3, 8, 8)).shape
        torch.Size([2, 8, 8, 3])
    """
    array, shape = as_tensor(name, array), tuple(array.shape)
    for option, given, allowed in (("layout", layout, LAYOUTS), ("value_range", value_range, RANGES)):
        if given is not None and given not in allowed:
            raise ValueError(f"{option} must be one of {', '.join(allowed)}, got {given!r}")
    if array.ndim not in (3, 4) or array.numel() == 0:
        raise ValueError(f"{name} has shape {shape}, but images are N×H×W, N×H×W×C or N×C×H×W, and not empty")
    if array.ndim == 3:
        if layout is None and (shape[2] in (1, 3, 4)) and min(shape[:2]) > 4:
            raise ValueError(
                f"{name} has shape {shape}, which looks like one image; add a first axis, or give --layout"
            )
        array, layout = array.unsqueeze(3), "nhwc"
    fitting = [kind for kind in fitting_layouts(array) if layout in (None, kind)]
    if not fitting:
        raise ValueError(
            f"{name} has shape {shape}, with no axis of 1, 3 or 4 channels where {layout or 'one'} belongs"
        )
    if len(fitting) == 2:
        raise ValueError(
            f"{name} has shape {shape}, which may be channels-first or -last; give --layout nchw or nhwc"
        )
    array = array.permute(0, 2, 3, 1) if fitting == ["nchw"] else array
    if value_range is None:
        value_range = range_of(*extremes(array, name), array.dtype, name)
    elif array.dtype == torch.uint8 and array.max() > 1:  # Such bytes can mean nothing else.
        value_range = "byte"
    if array.dtype == torch.uint8 and value_range == "byte" and array.shape[3] != 4:
        return array
    images = array.new_empty((*array.shape[:3], min(3, array.shape[3])), dtype=torch.uint8)
    for source, target in zip(array.split(256), images.split(256), strict=True):
        target.copy_(to_bytes(source, value_range, name))
    return images


def fitting_layouts(array: Tensor) -> list[str]:
    return [kind for kind, axis in LAYOUTS.items() if array.ndim == 4 and array.shape[axis] in (1, 3, 4)]


def extremes(array: Tensor, name: str) -> tuple[float, float]:
    if array.dtype == torch.uint8:
        return float(array.min()), float(array.max())
    extremes = torch.stack([torch.stack(part.float().aminmax()) for part in array.split(256)])
    check_finite(**{name: extremes})
    return extremes.min().item(), extremes.max().item()


def fits(value_range: str, low: float, high: float) -> bool:
    least, most = RANGES[value_range]
    return least - OVERSHOOT * most <= low and high <= (1 + OVERSHOOT) * most


def range_of(low: float, high: float, dtype: torch.dtype, name: str) -> str:
    """The range that values from `low` to `high` leave no doubt about."""
    whole, choices = not dtype.is_floating_point, "unit, signed or byte"
    if dtype in (torch.uint8, torch.uint16) and high == 1:
        choices = "unit if 1 is white, or byte"
    elif whole and high > 255 and low >= 0:
        if RANGES["14bit"][1] < high <= RANGES["16bit"][1]:
            return "16bit"
        choices = "10bit, 12bit, 14bit or 16bit"
    elif fits("unit", low, high) and dtype != torch.uint8 and (low >= -0.01 or high > 0.5):
        return "unit"
    elif fits("signed", low, high) and dtype != torch.uint8:
        if low <= -0.25 or high < 0.9:
            return "signed"
        choices = "unit or signed"
    elif fits("byte", low, high) and (high > 32 or (whole and low >= 0)):
        return "byte"
    raise ValueError(
        f"{name} has values from {low:.4g} to {high:.4g}, which leaves open what black and white are; "
        f"rescale them, or give --value-range {choices}"
    )


def to_bytes(values: Tensor, value_range: str, name: str) -> Tensor:
    """Channels come last. Transparent parts show white, as in image files."""
    low, high = RANGES[value_range]
    check_finite(**{name: (unit := (values.float() - low) / (high - low))})
    if unit.shape[-1] == 4:
        unit = 1 + (unit[..., :3] - 1) * unit[..., 3:]
    return unit.mul_(255).round_().clamp_(0, 255).to(torch.uint8)
