"""Matrix products on CPU."""

import platform
from pathlib import Path

import torch
from torch import Tensor

from ..anchors import Panel
from ..steps import Steps
from ..tasks import spans


def _made_by_intel() -> bool:
    if not (info := Path("/proc/cpuinfo")).exists():
        return "GenuineIntel" in platform.processor()
    with info.open("rb") as lines:
        return b"GenuineIntel" in lines.read(200)


INTEL = _made_by_intel()
STRIP_ROWS, STRIP_FEATURES = 256 if INTEL else 128, 512
# MKL is the faster on Intel processors. On AMD's it leaves AVX-512 unused, which oneDNN does not.
USE_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512" and not INTEL
)


def _suits_onednn(left: Tensor) -> bool:
    return USE_ONEDNN and left.dtype == torch.float32 and len(left) == 1


class CpuProducts(Steps):
    def panel_rows(self, features: int, dtype: torch.dtype) -> int:
        short = features < STRIP_FEATURES
        if short and dtype == torch.float64:  # Higher derivatives make several copies of each tile.
            return self.side // 2
        return self.side * 3 // 4 if USE_ONEDNN or (short and not INTEL) else self.side

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        if not _suits_onednn(left):
            return left @ right
        if not left.is_contiguous() and 2 * right.shape[2] < left.shape[1] and left.stride(1) == 1:
            # oneDNN needs a contiguous left factor, and the narrow one is cheaper to transpose.
            return self.multiply(right.mT.contiguous(), left.mT).mT
        weight = right[0].T if right.is_contiguous() else right[0].T.contiguous()
        return torch.ops.mkldnn._linear_pointwise(left.contiguous(), weight, None, "none", [], "")

    def products(self, left: Panel, right: Panel, result: Tensor) -> Tensor:
        """A panel of long rows meets itself in strips, to skip most of one triangle."""
        rows, others = left.residuals, right.residuals
        assert rows is not None and others is not None
        if left is not right or rows.shape[2] < STRIP_FEATURES:
            return (
                self.multiply(rows, others.mT).contiguous()
                if _suits_onednn(rows)
                else super().products(left, right, result)
            )
        for strip in spans(rows.shape[1], STRIP_ROWS, 16):
            part = self.multiply(rows[:, strip.start :], rows[:, strip].mT)
            result[:, strip.start :, strip] = part
            result[:, strip, strip.stop :] = part[:, strip.stop - strip.start :].mT
        return result

    def add_product(self, total: Tensor, left: Tensor, right: Tensor, factor: float) -> None:
        if len(total) == 1 and right.shape[2] == 1:  # A matrix product would first repack the whole tile.
            total[0, :, 0].addmv_(left[0], right[0, :, 0], alpha=factor)
        elif _suits_onednn(left):
            total.add_(self.multiply(left, right), alpha=factor)
        elif len(total) == 1:
            total[0].addmm_(left[0], right[0], alpha=factor)
        else:
            total.baddbmm_(left, right, alpha=factor)
