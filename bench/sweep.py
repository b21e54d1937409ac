"""Times other tile shapes on this card, and prints the best entries for the tile table.

Under TRITON_INTERPRET=1 it rehearses on tiny inputs, and its times mean nothing.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import fastmmd
from fastmmd.backends.triton import launch
from fastmmd.backends.triton.table import Tiles, table_for
from fastmmd_train._step import capture, on_side_stream

from .cases import Case, Catalogue
from .measure import seconds
from .regimes import relative_error

CANDIDATES: dict[tuple[str, str], list[tuple[int, ...]]] = {
    ("tile_sums", "dot"): [
        (128, 128, 32, 8, 2),
        (64, 64, 32, 4, 3),
        (64, 64, 64, 4, 2),
        (64, 64, 16, 4, 4),
        (32, 32, 32, 4, 2),
    ],
    ("panel_gradient", "dot"): [
        (64, 32, 64, 4, 3),
        (64, 16, 64, 4, 3),
        (128, 32, 64, 8, 3),
        (128, 32, 128, 8, 2),
        (64, 32, 128, 8, 3),
    ],
    ("partial_distances", "direct"): [(16, 16, 32, 8), (16, 16, 32, 4), (32, 32, 8, 8), (8, 8, 64, 4)],
    ("pooled_gradient", "direct"): [(4, 8, 64, 4), (8, 16, 32, 4), (16, 4, 64, 4), (8, 4, 128, 4)],
    ("pair_terms", "direct"): [(1, 32, 1, 1), (1, 64, 1, 2)],
    ("ridge_solve", "float64"): [(64, 64, 1, 16), (64, 64, 1, 4)],
    ("direct_gradient", "direct"): [(16, 32, 4, 4), (32, 32, 4, 8), (8, 64, 4, 4)],
    ("tile_sums", "direct"): [(32, 32, 1, 4), (64, 64, 1, 4)],
    ("gram", "dot"): [(128, 128, 32, 8, 2), (128, 64, 32, 8, 3), (64, 64, 32, 4, 3)],
}


def _workload(entry: tuple[str, str], catalogue: Catalogue, tiny: bool) -> Case:
    kernel, variant = entry
    if kernel == "ridge_solve":
        return catalogue.weights(1 if tiny else 781)
    if kernel == "gram":
        return catalogue.gram(*((40, 20) if tiny else (8192, 768)), gradient=False)
    if kernel in ("partial_distances", "pooled_gradient", "pair_terms"):
        return catalogue.cmmd("dense", True, shape=(8, 40) if tiny else (64, 3072))
    return catalogue.mmd2(257 if tiny else 8192, 3 if variant == "direct" else 20 if tiny else 768)


def _timed(work: Callable[[], Any], device: torch.device) -> float:
    if device.type == "cuda":  # In a graph, so that Python's overhead does not hide the kernels.
        on_side_stream(work)
        work = capture(work)
    return min(seconds(work, device, 5) for _ in range(3)) if device.type == "cuda" else seconds(work, device)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/sweep.json"))
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no trial after this long")
    args = parser.parse_args(argv)
    rehearsal, deadline = launch.INTERPRETED, time.monotonic() + args.seconds
    if not (rehearsal or torch.cuda.is_available()):
        parser.exit(1, "error: the sweep needs a CUDA device, or TRITON_INTERPRET=1 to rehearse\n")
    device = torch.device("cpu" if rehearsal else "cuda")
    table, trials = table_for(launch.capability(device)), []
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for entry, candidates in CANDIDATES.items():
        case = _workload(entry, Catalogue(device), rehearsal)
        inputs = case.inputs(0)
        work = partial(case.call, partial(case.ours, backend="triton"), inputs)
        expected, times = None, {}
        for tiles in [table[entry], *(Tiles(*shape) for shape in candidates[: 1 if rehearsal else None])]:
            if time.monotonic() > deadline:
                break
            trial: dict[str, Any] = {"entry": entry, "tiles": tiles}
            try:
                with mock.patch.dict(table, {entry: tiles}):
                    outputs = work()
                    expected = expected or outputs
                    if not max(map(relative_error, outputs, expected)) < 1e-4:
                        raise ArithmeticError("the result differs from that of the current tiles")
                    times[tiles] = trial["ms"] = 1e3 * _timed(work, device)
            except Exception as error:  # such as too little shared memory for this shape
                trial["error"] = f"{type(error).__name__}: {error}"[:300]
            trials.append(trial)
            args.out.write_text(
                json.dumps(
                    {"rehearsal": rehearsal, "fastmmd": fastmmd.__version__, "trials": trials}, indent=1
                )
            )
        if times:
            best = min(times, key=times.__getitem__)
            current = times.get(table[entry], float("nan"))
            comment = (
                "rehearsal, not a measurement" if rehearsal else f"{times[best]:.4g} ms; now {current:.4g} ms"
            )
            print(f"{entry}: Tiles{tuple(best)},  # {comment}", flush=True)


if __name__ == "__main__":
    main()
