"""`check --tune`: tries other tile shapes for each sweep on a GPU, and saves each winner at once."""

import functools
import json
import time

import torch

from .._engine import plans
from .._engine.triton.tile_shapes import TILES, Tiles, tile_table
from .._files import write_text
from .._machine import tuning_file
from . import trials
from .toolkit import milliseconds

GAIN = 0.93  # of the time, which a shape must reach to win over the noise
ROWS = 4096
# For each entry of the tile table: the features of a loss that uses it, and the other shapes to try.
CANDIDATES = {
    "sweep 128": (128, [(128, 16, 8, 2), (128, 32, 8, 1)]),
    "sweep stored": (768, [(128, 16, 8, 1), (128, 16, 8, 3)]),
    "sweep 64": (64, [(64, 32, 4, 1), (128, 16, 8, 2), (128, 32, 8, 2)]),
    "sweep 32": (32, [(64, 32, 4, 2), (128, 16, 8, 2), (128, 32, 8, 2)]),
    "sweep short": (3, [(64, 8, 1, 1), (128, 4, 2, 1), (128, 8, 4, 1)]),
}


def _time(trial: trials.Trial, device: torch.device) -> float:
    plans.forget()
    if not trial.error() <= 1:
        raise ArithmeticError("its result is wrong")
    return milliseconds(trial.ours, device)


def tune(device: torch.device, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    table = tile_table(device)
    path = tuning_file(device)
    path.parent.mkdir(parents=True, exist_ok=True)
    print()
    for name, (features, shapes) in CANDIDATES.items():
        if time.monotonic() > deadline:
            print(f"{name}: not tried, as the time ran out")
            continue
        trial = trials.loss(ROWS, features, device, "triton")
        trial = trial._replace(exact=functools.cache(trial.exact))
        best = table[name] = TILES[name]
        least = _time(trial, device)
        notes = [f"{least:.3g} ms by default"]
        for rows, columns, warps, stages in shapes:
            if time.monotonic() > deadline:
                break
            table[name] = Tiles(rows, columns, best.features, warps, stages)
            shape = f"{rows} × {columns}, {warps} warps, {stages} stages"
            try:
                milliseconds = _time(trial, device)
            except Exception as error:  # such as too little shared memory for this shape
                notes.append(f"{shape}: {str(error).partition(chr(10))[0][:80]}")
                continue
            notes.append(f"{shape}: {milliseconds:.3g} ms")
            if milliseconds < GAIN * least:
                best, least = table[name], milliseconds
        table[name] = best
        plans.forget()
        write_text(path, json.dumps({entry: table[entry] for entry in CANDIDATES}))
        print(f"{name}: {'; '.join(notes)}", flush=True)
    print(f"saved to {path}")
