"""What can be counted of the GPU's work without a GPU: `python -m bench.kernels`."""

import argparse
import json
import re
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

import fastmmd
from fastmmd.kernels import Energy

from . import rivals
from .report import table
from .stand_in import SHARED_MEMORY, Launch, TorchOps, pretend_gpu


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mmd2": fastmmd.mmd2,
    "rke": lambda a, b: fastmmd.rke(b, sigma=2.0),
    "cached cmmd": lambda a, b: fastmmd.cmmd(a, None, b, weights=empty(len(a), len(a))),
    "ladder": lambda a, b: fastmmd.mmd2(a, b, sigmas="ladder"),
    "median": lambda a, b: fastmmd.mmd2(a, b, sigmas="median"),
    "per_sigma": lambda a, b: fastmmd.mmd2(a, b, per_sigma=True),
    "cmmd, two draws": lambda a, b: fastmmd.cmmd(a, empty(len(a), 3), b, draws=2, kernel=Energy(), ridge=1),
    "hsic": fastmmd.hsic,
    "mmd2 without Triton": lambda a, b: fastmmd.mmd2(a, b, backend="torch"),
    "eager textbook mmd2": rivals.mmd2,
}
SHAPES = ((1024, 128), (16_384, 128), (2048, 768))


class Count(NamedTuple):
    launches: list[str]  # Triton's, then torch's
    workspace_bytes: int


def count(loss: str, rows: int, features: int, capability: int = 89, both: bool = False) -> Count:
    """For a value and the gradient of the second set, or of `both`. No value can be read, as there is
    none."""
    a = empty(rows, features).requires_grad_(both)
    b = empty(rows * (2 if "draws" in loss else 1), features).requires_grad_()
    with pretend_gpu(capability) as launches, TorchOps() as ops:
        value = LOSSES[loss](a, b)
        torch.autograd.grad(value, [a, b] if both else b, torch.ones_like(value), allow_unused=True)
    return Count(
        [launch.name for launch in launches] + ops.launched, ops.peak_bytes - b.nbytes - both * a.nbytes
    )


def resources(launch: Launch) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(launch.compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    figures = {name: int(number) for name, number in re.findall(r"(REG|STACK):(\d+)", usage)}
    return {
        "registers": figures["REG"],
        "spilled": figures["STACK"],
        "shared": launch.compiled.metadata.shared,
        "tensor cores": "mma" in launch.compiled.asm["ptx"],
    }


def sweeps(capability: int, features: list[int]) -> dict[str, dict[str, Any]]:
    """Compiles every kernel of `mmd2` at these features, and gives the resources of each sweep."""
    found = {}
    for width in features:
        with pretend_gpu(capability, build=True) as launches:
            fastmmd.mmd2(empty(1024, width), empty(1024, width).requires_grad_())
        *single, double = (launch for launch in launches if launch.name == "sweep")
        found[f"{width} features"] = resources(single[-1])
    return found | {"float64": resources(double)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpus", type=int, nargs="*", default=list(SHARED_MEMORY), help="such as 86 for sm_86")
    parser.add_argument("--features", type=int, nargs="+", default=[3, 32, 64, 128, 768])
    parser.add_argument("--json", action="store_true", help="print only the resources, as JSON")
    args = parser.parse_args()
    compiled = {f"sm_{capability}": sweeps(capability, args.features) for capability in args.gpus}
    if args.json:
        print(json.dumps(compiled))
        return
    warnings.simplefilter("ignore")

    def launches(loss: str, shape: tuple[int, int]) -> str | None:
        if shape[0] > 2048 and loss in ("cmmd, two draws", "hsic"):
            return None
        return " / ".join(str(len(count(loss, *shape, both=both).launches)) for both in (False, True))

    rows = [[loss, *(launches(loss, shape) for shape in SHAPES)] for loss in LOSSES]
    print(table(["call", *(f"{n:,} × {features}" for n, features in SHAPES)], rows), end="\n\n")
    rows = [
        [
            name,
            *(
                "{registers} / {spilled} / {kib:.0f}".format(**each[name], kib=each[name]["shared"] / 1024)
                for each in compiled.values()
            ),
        ]
        for name in next(iter(compiled.values()))
    ]
    print(table(["sweep", *compiled], rows))


if __name__ == "__main__":
    main()
