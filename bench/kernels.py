"""What the compiled sweeps cost, counted without a GPU: `python -m bench.kernels`."""

import argparse
import json
import subprocess
import sys
import warnings
from typing import Any
from unittest import mock

import torch

import fastmmd
from fastmmd._engine.triton import program

from .null_gpu import SHARED_MEMORY, null_gpu
from .report import table
from .sass import code_of


def sweep(capability: int, features: int) -> dict[str, Any]:
    """Of `mmd2` with one Gaussian and one gradient. Only its kernels over the pairs are compiled."""
    a, b = torch.empty(1024, features), torch.empty(1024, features)
    compile_launch, compiled = program._compiled, {}

    def compile_pairs(launch: program.Launch) -> None:
        if launch.name.endswith(("sweep", "products")):
            compiled[launch.name] = launch.tiles, compile_launch(launch)

    with (
        null_gpu(capability),
        mock.patch.object(program, "_compiled", compile_pairs),
        mock.patch.multiple(program.Program, _pack=mock.DEFAULT, replay=mock.DEFAULT),
    ):
        fastmmd.mmd2(a, b.requires_grad_(), sigmas=1.0, backend="triton")
    products = compiled.pop("products", None)
    ((tiles, kernel),) = compiled.values()
    code = code_of(kernel)
    figures = code.per_pair(tiles)
    if products:  # Then the figure is for one chunk of the features: its products, and its sweep.
        steps = tiles.features / min(products[0].features, tiles.features)
        of_products = code_of(products[1]).per_pair(products[0], "HMMA|HGMMA|FFMA")
        figures = {name: figure + steps * of_products[name] for name, figure in figures.items()}
    resources = {"registers": code.registers, "stack": code.stack_bytes, "shared": code.shared_bytes}
    return figures | resources | {"tensor cores": "mma" in kernel.asm["ptx"]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.kernels", description=__doc__)
    parser.add_argument("gpus", type=int, nargs="*", default=list(SHARED_MEMORY), help="such as 86 for sm_86")
    parser.add_argument("--features", type=int, nargs="+", default=[3, 8, 32, 64, 128, 768])
    parser.add_argument("--json", action="store_true", help="print the figures of the first GPU as JSON")
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    if args.json:
        print(json.dumps({features: sweep(args.gpus[0], features) for features in args.features}))
        return
    command = [sys.executable, "-m", "bench.kernels", "--json", "--features", *map(str, args.features), "--"]
    found = {gpu: json.loads(subprocess.check_output([*command, str(gpu)])) for gpu in args.gpus}
    cell = "{instructions:.0f} / {spills:.0f} / {registers}"
    rows = [
        [features, *(cell.format(**each[features]) for each in found.values())]
        for features in map(str, args.features)
    ]
    print("Instructions for a pair / spills in the tile loops / registers\n")
    print(table(["features", *(f"sm_{gpu}" for gpu in found)], rows))


if __name__ == "__main__":
    main()
