"""What the compiler makes of every Triton kernel: `python -m bench.kernels`. It needs Triton but no GPU."""

import argparse
import json
import re
import subprocess
import tempfile
from typing import Any

import torch
import triton

from fastmmd import kernels
from fastmmd.backends import dispatch
from fastmmd.backends.tasks import BlockWeights, Dense, Groups, PairWeights, RankOne, Task, Uniform

from .report import table
from .stand_in import SHARED_MEMORY, Launch, recorded_launches

OTHER_KERNELS = (
    *(kernels.Laplace(1), kernels.Matern(1), kernels.Matern(1, 2.5), kernels.RationalQuadratic(1, 0.7)),
    *(kernels.Energy(), kernels.Energy(1.5), kernels.Polynomial()),
)


def empty(*shape: int, dtype: torch.dtype = torch.float64) -> torch.Tensor:
    return torch.empty(1, *shape, dtype=dtype, device="meta")


def pair_sum(
    rows: int,
    features: int,
    kernel: Any = None,
    weights: PairWeights | None = None,
    dtype: torch.dtype = torch.float32,
) -> Any:
    """A value and a gradient, on tensors without data."""
    weights, profile = weights or Uniform(), (kernel or kernels.Gaussian(1))._profile()
    task = Task(profile, "triton", "float32", "all", type(weights).__name__, want_b=True)
    return dispatch.run(
        "pair_sum", task, *(empty(rows, features, dtype=dtype) for _ in "ab"), empty(7), weights
    )


def launch_everything(odd: bool, variants: bool) -> None:
    """Each entry of the tile table. `odd` sizes are no multiples of 16, which changes register use."""
    many, long, task = 1024 + odd, 512 + odd, Task(kernels.Gaussian(1)._profile(), "triton", "float32")
    for dtype in (torch.float32, torch.float64):
        pair_sum(64, long, weights=Dense(*[empty(64, 64, dtype=torch.float32)] * 3), dtype=dtype)
        pair_sum(many, long, dtype=dtype)
        pair_sum(many, 3, dtype=dtype)
    dispatch.run("solve", task, empty(64 - odd, 64 - odd), None)
    if not variants:
        return
    labels, rows = empty(many, dtype=torch.int64), empty(many, 64 + odd, dtype=torch.float32)
    for weights in (
        RankOne(*[empty(many)] * 4),
        Groups(empty(many), empty(many), labels, labels),
        Dense(*[empty(many, many)] * 3),
    ):
        pair_sum(many, 64 + odd, weights=weights)
    for count in (64, many):  # Triton compiles a size of 1 as a constant.
        pair_sum(count, 1)
    for kernel in OTHER_KERNELS:
        pair_sum(64, long, kernel)
        pair_sum(many, 64 + odd, kernel)
    dispatch.run("matrix", task, rows, rows, empty(7))
    dispatch.run("matrix", task, empty(64, 64), empty(64, 64), empty(7))
    dispatch.run(
        "product",
        task._replace(profile=task.profile.slope()),
        *[rows.double()] * 2,
        empty(7),
        rows.double(),
        None,
        BlockWeights(),
    )


def _loops(assembly: str) -> list[str]:
    """Each innermost loop's instructions: from a label to the branch back to it, with no exit between."""
    found = []
    for branch in re.finditer(r"BRA\S* [^;]*`\((\.L_x_\d+)\)", assembly):
        if (
            0 <= (start := assembly.find(branch[1] + ":")) < branch.start()
            and "EXIT" not in assembly[start : branch.start()]
        ):
            found.append((start, branch.end()))
    inner = [(a, b) for a, b in found if not any(a <= c and d <= b and (a, b) != (c, d) for c, d in found)]
    return [assembly[start:stop] for start, stop in inner]


def inspect(call: Launch, card: int) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(call.compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
        assembly = subprocess.check_output(
            [triton.knobs.nvidia.nvdisasm.path, "-c", cubin.name], text=True, stderr=subprocess.DEVNULL
        )
    figures = {name: int(number) for name, number in re.findall(r"(REG|STACK):(\d+)", usage)}
    hot = [loop for loop in _loops(assembly) if re.search(r"\b(FFMA|FADD|FMUL)\b", loop)]
    return {
        "entry": call.entry,
        "formula": call.options.get("NAME"),
        "card": card,
        "registers": figures["REG"],
        "spilled": figures["STACK"],
        "shared": call.compiled.metadata.shared,
        "float32_loops": len(hot),
        "float64_in_them": sum(len(re.findall(r"\b(DFMA|DADD|DMUL|F2F\S*F64)", loop)) for loop in hot),
        "tensor_core_instructions": len(re.findall(r"\b\w*[HID]G?MMA", assembly)),
    }


def resources(card: int, sizes: list[str], variants: bool) -> list[dict[str, Any]]:
    with recorded_launches(card) as launches:
        for kind in sizes:
            launch_everything(kind == "odd", variants)
    return [inspect(call, card) for call in {call.compiled.hash: call for call in launches}.values()]


def recompilations(card: int) -> int:
    """How many more kernels are compiled as the number of rows changes."""
    with recorded_launches(card) as launches:
        counts = []
        for rows in (64, 1024), (33, 48, 250, 777, 4097, 5000):
            for count in rows:
                pair_sum(count, 512)
            counts.append(len({call.compiled.hash for call in launches}))
    return counts[1] - counts[0]


def markdown(rows: list[dict[str, Any]]) -> str:
    """The worst case of each table entry: registers / spilled bytes / KiB of shared memory."""

    def cell(entry: str, card: int) -> str:
        same = [row for row in rows if (row["entry"], row["card"]) == (entry, card)]
        registers, spilled, shared = (
            max(row[key] for row in same) for key in ("registers", "spilled", "shared")
        )
        return f"{registers} / {spilled} / {shared / 1024:.0f}"

    cards, entries = sorted({row["card"] for row in rows}), sorted({row["entry"] for row in rows})
    return table(
        ["kernel", *(f"sm_{card}" for card in cards)], [[e, *(cell(e, c) for c in cards)] for e in entries]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cards", type=int, nargs="*", default=list(SHARED_MEMORY), help="such as 86 for sm_86"
    )
    parser.add_argument("--sizes", nargs="+", choices=["aligned", "odd"], default=["aligned", "odd"])
    parser.add_argument(
        "--variants",
        type=int,
        nargs="*",
        help="the cards that also get every formula and kind of weights (default: all)",
    )
    parser.add_argument("--json", action="store_true", help="print every compilation, not the table")
    args = parser.parse_args()
    varied = args.cards if args.variants is None else args.variants
    rows = [row for card in args.cards for row in resources(card, args.sizes, card in varied)]
    print(
        json.dumps({"kernels": rows, "recompilations": recompilations(args.cards[0])})
        if args.json
        else markdown(rows)
    )


if __name__ == "__main__":
    main()
