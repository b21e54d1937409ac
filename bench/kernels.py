"""What the compiler makes of every kernel: `python -m bench.kernels`. It needs Triton but no GPU."""

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fastmmd.backends import triton as backend
from fastmmd.backends.interface import AA, AB, BB, PairSum
from fastmmd.backends.triton import launch

SHARED_MEMORY = {75: 65_536, 86: 101_376, 89: 101_376, 90: 232_448, 120: 101_376}
POINTERS = {torch.float32: "*fp32", torch.float64: "*fp64", torch.int32: "*i32", torch.int64: "*i64"}


class Launch(NamedTuple):
    kernel: Any
    config: launch.Config
    programs: int
    arguments: tuple[Any, ...]
    constants: dict[str, Any]


@contextmanager
def recorded_launches(execute: bool) -> Iterator[list[Launch]]:
    launches: list[Launch] = []
    real = launch.run

    def record(*call: Any) -> None:
        launches.append(Launch(*call))
        if execute:
            real(*call)

    with mock.patch.object(launch, "run", record):
        yield launches


def every_launch(capability: int, precision: str = "float32") -> list[Launch]:
    """One launch of each distinct compiled kernel, from the real launchers run on tensors without data."""
    with (
        mock.patch.object(launch, "capability", lambda device: capability),
        recorded_launches(False) as launches,
    ):
        for dtype, features in ((torch.float32, 3072), (torch.float32, 3), (torch.float64, 3072)):
            gammas = torch.empty(1, 7, dtype=torch.float64, device="meta")
            for rows in (64, 16_384):
                a, b = torch.empty(2, 1, rows, features, dtype=dtype, device="meta")
                backend.pair_sum(
                    PairSum(
                        (a, b), gammas, gammas[:, :3], (AA, BB, AB), wanted=(True, True), precision=precision
                    )
                )
            backend.gram(a, b, gammas, precision)
            backend.kernel_matmul(a, b, a.new_empty(1, rows, 1008), gammas, precision)
        backend.ridge_solve(torch.empty(781, 64, 64, dtype=torch.float64, device="meta"), None, gammas, 0.01)
    distinct: dict[str, Launch] = {}
    for call in launches:
        distinct.setdefault(f"{call.config}{call.constants}{call.arguments[0].dtype}", call)
    return list(distinct.values())


def inspect(call: Launch, capability: int, aligned: bool) -> dict[str, Any]:
    """Compile as the JIT would. Unless `aligned`, no size is a multiple of 16, which changes register use."""
    signature, hints = dict.fromkeys(call.kernel.arg_names, "constexpr"), {}
    for parameter, value in zip(call.kernel.params, call.arguments, strict=False):
        pointer = isinstance(value, torch.Tensor)
        signature[parameter.name] = POINTERS[value.dtype] if pointer else "i32"
        if pointer or (aligned and not parameter.do_not_specialize):
            hints[(parameter.num,)] = [["tt.divisibility", 16]]
    tiles = call.config.tiles
    compiled = triton.compile(
        ASTSource(call.kernel, signature, call.constants, hints),
        target=GPUTarget("cuda", capability, 32),
        options=launch.compiler_options(tiles),
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    figures = {name: int(number) for name, number in re.findall(r"(REG|STACK):(\d+)", usage)}
    ptx = compiled.asm["ptx"]
    return {
        "kernel": call.config.kernel,
        "variant": call.config.variant,
        "input": str(call.arguments[0].dtype).removeprefix("torch."),
        "architecture": capability,
        "aligned": aligned,
        "tiles": list(tiles),
        "programs": call.programs,
        "registers": figures["REG"],
        "spilled": figures["STACK"],
        "shared": compiled.metadata.shared,
        "tensor_cores": bool(re.search(r"\b(wgmma\.mma_async|mma\.sync)", ptx)),
        "wide_loads": bool(re.search(r"ld\.global\S*\.(v4\.[bf]32|v2\.[bf]64)|cp\.async\.cg", ptx)),
    }


def resources(capability: int, precision: str, sizes: list[str]) -> list[dict[str, Any]]:
    calls = every_launch(capability, precision)
    if precision == "tf32":  # the other kernels do not change
        calls = [
            call
            for call in calls
            if call.constants.get("PRECISION") == "tf32" and call.config.variant == "dot"
        ]
    return [inspect(call, capability, kind == "aligned") for call in calls for kind in sizes]


def markdown(rows: list[dict[str, Any]]) -> str:
    """The worst case of each table entry: registers / spilled bytes / KiB of shared memory."""
    architectures = sorted({row["architecture"] for row in rows})
    lines = ["| kernel | variant | " + " | ".join(f"sm_{cc}" for cc in architectures) + " |"]
    lines.append("|---" * (2 + len(architectures)) + "|")
    for entry in sorted({(row["kernel"], row["variant"]) for row in rows}):
        cells = []
        for cc in architectures:
            same = [
                row for row in rows if (row["kernel"], row["variant"], row["architecture"]) == (*entry, cc)
            ]
            registers, spilled, shared = (
                max(row[key] for row in same) for key in ("registers", "spilled", "shared")
            )
            marks = "T" * any(row["tensor_cores"] for row in same) + "W" * any(
                row["wide_loads"] for row in same
            )
            cells.append(f"{registers} / {spilled} / {shared / 1024:.0f} {marks}".strip())
        lines.append("| " + " | ".join([*entry, *cells]) + " |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "architectures", type=int, nargs="*", default=list(SHARED_MEMORY), help="such as 86 for sm_86"
    )
    parser.add_argument("--precision", choices=["float32", "tf32"], default="float32")
    parser.add_argument("--sizes", nargs="+", choices=["aligned", "odd"], default=["aligned", "odd"])
    parser.add_argument("--json", action="store_true", help="print every compilation, not the table")
    args = parser.parse_args()
    rows = [
        row for capability in args.architectures for row in resources(capability, args.precision, args.sizes)
    ]
    print(json.dumps(rows) if args.json else markdown(rows))


if __name__ == "__main__":
    main()
