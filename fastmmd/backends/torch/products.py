"""Float32 matrix products on CPU."""

import torch
from torch import Tensor

# MKL leaves AVX-512 unused on AMD processors, where oneDNN is then about three times as fast.
USE_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def full_precision() -> bool:
    """False if the program has let torch round the factors of float32 products on CPU."""
    return torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]


def product(left: Tensor, right: Tensor) -> Tensor:
    if USE_ONEDNN:
        return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right.T, None, "none", [], "")
    return torch.mm(left, right)


def add_product(total: Tensor, left: Tensor, right: Tensor, factor: float) -> None:
    if USE_ONEDNN:
        total.add_(product(left, right), alpha=factor)
    else:
        total.addmm_(left, right, alpha=factor)
