"""`check --tune`: tries one choice at a time, and saves each winner as soon as it is known."""

import functools
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..backends import dispatch, saved_tuning
from ..backends.plan import Tuning, tuning
from . import trials
from .forcing import forced

GAIN = 0.93  # of the time, which a choice must reach to win over the noise
CARD_TILES = {
    "step": [(64, 64, 32, 8), (16, 128, 32, 4), (32, 128, 32, 8), (32, 32, 32, 4)],
    "distances": [(16, 16, 32, 8), (16, 16, 16, 4), (32, 32, 8, 8)],
    "finish": [(4, 8, 64, 4), (8, 16, 32, 4), (16, 4, 64, 4), (8, 4, 128, 4)],
    "direct": [(64, 64, 1, 8), (32, 32, 1, 4)],
    "substitute": [(64, 8, 1, 1), (64, 16, 1, 4)],
}


class Knob(NamedTuple):
    name: str  # a field of `Tuning`, or a kernel in the tile table
    candidates: list[Any]
    shapes: list[tuple[int, int]]  # of the losses that it decides; none for the solve

    def set(self, choices: Tuning, value: Any) -> Tuning:
        if self.name in Tuning._fields:
            return choices._replace(**{self.name: value})
        return choices._replace(tiles=tuple((dict(choices.tiles) | {self.name: value}).items()))


def knobs(card: bool) -> Iterator[Knob]:
    """The most valuable first."""
    many = 8192 if card else 2048
    if card:
        yield Knob("halves", [False, True], [(many, 768), (many, 3072)])
    yield Knob("side", [2048, 3072, 4096] if card else [512, 768, 1024, 1536], [(many, 64), (many, 768)])
    yield Knob(
        "few_rows",
        [256, 512, 1024] if card else [256, 384, 512],
        [(rows, 768) for rows in ((192, 384) if card else (160, 224))],
    )
    yield Knob("direct_features", [2, 4, 8, 16], [(many, features) for features in (3, 6, 12)])
    shapes = {"step": [(many, 64)], "direct": [(many, 3)], "substitute": []}
    for name, candidates in CARD_TILES.items() if card else ():
        yield Knob(name, list(candidates), shapes.get(name, [(64, 3072)]))


def _time(knob: Knob, choices: Tuning, place: torch.device, work: list[trials.Trial]) -> float:
    with forced(place, dispatch.avoided(), tuned=choices):
        if not all(trial.error() <= 1 for trial in work):
            raise ArithmeticError("its result is wrong")
        return statistics.geometric_mean(
            trials.milliseconds(_replayed(trial, knob, place), place) for trial in work
        )


def _replayed(trial: trials.Trial, knob: Knob, place: torch.device) -> Any:
    """In a graph, Python's time does not hide that of a small kernel."""
    if place.type != "cuda" or knob.name in Tuning._fields:
        return trial.ours
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        trial.ours()
    return graph.replay


def tune(place: torch.device, seconds: float) -> None:
    card, deadline = place.type == "cuda", time.monotonic() + seconds
    best, backend = tuning(dispatch.describe(place)._replace(tuned=None), card), "triton" if card else "torch"
    path = saved_tuning.save(place, best)
    print()
    for knob in knobs(card):
        if time.monotonic() > deadline:
            print(f"{knob.name}: not tried, as the time ran out")
            continue
        work = [trials.loss(*shape, place, backend) for shape in knob.shapes] or [
            trials.solve(781, place, backend)
        ]
        work = [trial._replace(exact=functools.cache(trial.exact)) for trial in work]
        start, least = best, _time(knob, best, place, work)
        notes = [f"{least:.3g} ms by default"]
        for value in knob.candidates:
            if (choices := knob.set(start, value)) == start or time.monotonic() > deadline:
                continue
            try:
                found = _time(knob, choices, place, work)
            except Exception as error:  # such as too little shared memory for this shape
                notes.append(f"{value}: {str(error).partition(chr(10))[0][:80]}")
                continue
            notes.append(f"{value}: {found:.3g} ms")
            if found < GAIN * least:
                best, least = choices, found
                saved_tuning.save(place, best)
        print(f"{knob.name}: {'; '.join(notes)}", flush=True)
    dispatch.describe.cache_clear()
    print(f"saved {best} to {path}")
