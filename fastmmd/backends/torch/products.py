"""Matrix products on CPU."""

import platform
from pathlib import Path

import torch
from torch import Tensor

from ..interface import spans

STRIP_ROWS, STRIP_FEATURES = 128, 512


def _made_by_intel() -> bool:
    if not (info := Path("/proc/cpuinfo")).exists():
        return "GenuineIntel" in platform.processor()
    with info.open("rb") as lines:
        return b"GenuineIntel" in lines.read(200)


# MKL is the faster on Intel processors. On AMD's it leaves AVX-512 unused, which oneDNN does not.
USE_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and not _made_by_intel()
)


def full_precision() -> bool:
    """False if the program has let torch round the factors of float32 products on CPU."""
    return torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]


def product(left: Tensor, right: Tensor) -> Tensor:
    if USE_ONEDNN and left.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right.T, None, "none", [], "")
    return torch.mm(left, right)


def symmetric_product(rows: Tensor) -> Tensor:
    """rows @ rows.T. Long rows go in strips, each against the later ones, to skip most of one triangle."""
    if rows.shape[1] < STRIP_FEATURES:
        return product(rows, rows.T)
    result = rows.new_empty(len(rows), len(rows))
    for strip in spans(0, len(rows), STRIP_ROWS, 16):
        part = product(rows[strip.start :], rows[strip].T)
        result[strip.start :, strip] = part
        result[strip, strip.stop :] = part[strip.stop - strip.start :].T
    return result


def add_product(total: Tensor, left: Tensor, right: Tensor, factor: float) -> None:
    if not (USE_ONEDNN and left.dtype == torch.float32):
        total.addmm_(left, right, alpha=factor)
    elif left.is_contiguous() or 2 * right.shape[1] >= left.shape[0]:
        total.add_(product(left, right), alpha=factor)
    else:  # oneDNN needs a contiguous left factor, and the narrow one is cheaper to transpose.
        total.add_(product(right.T, left.T).T, alpha=factor)
