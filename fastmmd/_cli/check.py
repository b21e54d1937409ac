"""Prove the library on this device: every route against float64, and timed beside eager PyTorch."""

import argparse
import os
import sys
import traceback
from collections.abc import Iterator

import torch

from ..backends import dispatch, saved_tuning
from ..backends.plan import LAST_RESORTS, ROUTES, tuning
from . import trials
from .forcing import forced


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tune",
        action="store_true",
        help="also try other routes and tiles, and save the winners for this device",
    )
    parser.add_argument(
        "--seconds", type=float, default=300, help="start no tuning trial after this long (default: 300)"
    )
    parser.add_argument("--no-timing", action="store_true", help="only check the results")


def device_routes(place: torch.device) -> Iterator[str]:
    facts, interpreted = dispatch.describe(place), os.environ.get("TRITON_INTERPRET") == "1"
    usable = {
        "cpu": place.type == "cpu" and facts.loops,
        "triton": place.type == "cuda" or interpreted,
        "torch": True,
    }
    for name in ROUTES:
        if usable[name.partition("-")[0]] and (place.type == "cpu" or name != "torch-paired"):
            yield name


def _row(name: str, place: torch.device, timed: bool) -> tuple[str, bool]:
    triton = name.startswith("triton")
    timed = timed and not (triton and place.type == "cpu")  # The interpreter's times mean nothing.
    choices = tuning(dispatch.describe(place), triton)._replace(halves=True, few_rows=320, direct_features=4)
    helpers = {"cpu-few-rows", "triton-direct"} if name.endswith("solve") else set()  # for the gram matrix
    try:
        without = set(ROUTES) - {name, *LAST_RESORTS, *helpers}
        with forced(place, without, tuned=choices, loops=name.startswith("cpu")):
            each = trials.for_route(name, place, timed)
            with dispatch.watching() as taken:
                error = max(trial.error() for trial in each)
            if name not in taken:
                raise RuntimeError(f"{taken[-1]} ran in its place")
            times = [trials.milliseconds(work, place) for work in each[-1][1:3]] if timed else []
    except Exception as failure:  # Whatever goes wrong belongs in the report.
        return (
            f"| {name} | FAILED: "
            f"{traceback.format_exception_only(failure)[-1].splitlines()[0][:200]} | | | | | |",
            False,
        )
    speed = (
        f"{each[-1].label} | {times[0]:.3g} | {times[1]:.3g} | {times[1] / times[0]:.2f}×"
        if times
        else " | | |"
    )
    return f"| {name} | {'ok' if error <= 1 else 'WRONG'} | {error:.2g} | {speed} |", error <= 1


def run(args: argparse.Namespace) -> None:
    place = torch.empty(0, device=args.device).device
    place = torch.device("cpu") if place.type == "mps" else place  # which works on such tensors
    facts = dispatch.describe(place)
    print(f"{saved_tuning.device_name(place)}; " + ", ".join(map(" ".join, saved_tuning.versions().items())))
    print(
        f"C++ loops: {'built' if facts.loops else 'not built'}; tuning: "
        f"{'saved' if facts.tuned else 'default'}\n"
    )
    print(
        "| route | result | worst error / bound | timed work | ms | eager ms | speed-up |\n"
        + "|---" * 7
        + "|",
        flush=True,
    )
    failed = []
    for name in device_routes(place):
        line, passed = _row(name, place, not args.no_timing)
        print(line, flush=True)
        failed += [name] * (not passed)
    if avoidable := [name for name in failed if name not in LAST_RESORTS]:
        print(
            f"\nTo keep clear of what failed, set {dispatch.AVOID}={','.join(avoidable)} and "
            f"report this table."
        )
    if set(failed) & set(LAST_RESORTS):
        print(
            "\nA route in plain torch ops failed. No setting avoids those: use float64 input or "
            "another device, and report this table."
        )
    if args.tune and failed:
        print("Nothing was tuned.")
    elif args.tune:
        from .tune import tune

        tune(place, args.seconds)
    if failed:
        sys.exit(1)
