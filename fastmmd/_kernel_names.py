"""Kernels as the commands name them."""

import re
from typing import Any

from . import kernels

KERNELS: dict[str, Any] = {
    **{"gaussian": kernels.Gaussian, "laplace": kernels.Laplace, "matern": kernels.Matern},
    **{"rational-quadratic": kernels.RationalQuadratic, "energy": kernels.Energy},
    **{"polynomial": kernels.Polynomial, "linear": kernels.Linear},
}
KERNEL_HELP = f"{', '.join(KERNELS)}; a number after a colon is its nu, alpha, power or degree"


def named_kernel(text: str, sigmas: Any) -> kernels.Kernel:
    if (
        not (match := re.fullmatch(r"([a-z-]+)(?::([\d.]+))?", text.lower().replace("_", "-")))
        or match[1] not in KERNELS
    ):
        raise ValueError(
            f"--kernel must be one of {', '.join(KERNELS)}, perhaps with a number as in "
            f"matern:2.5; got {text!r}"
        )
    kind = KERNELS[match[1]]
    numbers = [] if match[2] is None else [int(match[2]) if match[2].isdigit() else float(match[2])]
    if numbers and match[1] in ("gaussian", "laplace", "linear"):
        raise ValueError(f"--kernel {match[1]} takes no number; bandwidths have their own flag")
    if issubclass(kind, kernels._WithBandwidths):
        return kind(sigmas, *numbers)
    return kind(*numbers)
