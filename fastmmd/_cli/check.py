"""Prove the library on this device: every route against float64, and timed beside eager PyTorch."""

import argparse
import os
import sys
import traceback

import torch

from .. import _machine
from .._engine import plans
from .._engine.cpu import library
from .._engine.recorder import recording
from . import trials
from .toolkit import milliseconds

WITHOUT_LOOPS = (
    "C++ loops: missing, as {why}. On a CPU, float64 torch ops do their work, with the same results, but "
    "several "
    "times more slowly and slower than torch.compile. To build the loops, install g++ or clang on Linux or "
    "macOS, "
    "and run pip install -v . again."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tune",
        action="store_true",
        help="also try other tile shapes on a GPU, and save the winners",
    )
    parser.add_argument(
        "--seconds", type=float, default=300, help="start no tuning trial after this long (default: 300)"
    )
    parser.add_argument("--no-timing", action="store_true", help="only check the results")


def device_routes(device: torch.device) -> list[str]:
    usable = {
        "cpu": device.type == "cpu" and library.loops is not None,
        "triton": device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1",
        "torch": True,
    }
    has_tensor_cores = plans.describe(device).has_tensor_cores
    return [
        route
        for route in plans.ROUTES
        if usable[route.partition("-")[0]] and (has_tensor_cores or route != "triton-fused")
    ]


def _row(route: str, device: torch.device, timed: bool) -> tuple[str, bool]:
    """The trials go through the public functions, so they take the path that every call takes."""
    timed = timed and not (route.startswith("triton") and device.type == "cpu")  # That is the interpreter.
    try:
        with plans.steered(without=["cpu"] if route == "torch" else []):
            each = trials.for_route(route, device, timed)
            with recording() as events:
                error = max(trial.error() for trial in each)
            if route not in events:
                raise RuntimeError(f"{events[-1]} ran in its place")
            times = [milliseconds(work, device) for work in (each[-1].ours, each[-1].eager) if timed]
    except Exception as failure:  # Whatever goes wrong belongs in the report.
        cause = traceback.format_exception_only(failure)[-1].splitlines()[0][:200]
        return f"| {route} | FAILED: {cause} | | | | | |", False
    speed = (
        f"{each[-1].label} | {times[0]:.3g} | {times[1]:.3g} | {times[1] / times[0]:.2f}×"
        if times
        else " | | |"
    )
    return f"| {route} | {'ok' if error <= 1 else 'WRONG'} | {error:.2g} | {speed} |", error <= 1


def run(args: argparse.Namespace) -> None:
    device = torch.empty(0, device=args.device).device
    device = torch.device("cpu") if device.type == "mps" else device  # which works on such tensors
    print(f"{_machine.device_name(device)}; " + ", ".join(map(" ".join, _machine.versions().items())))
    if library.loops is None:
        print(WITHOUT_LOOPS.format(why=library.why_missing))
    else:
        print(f"C++ loops: built for {library.instruction_set()}")
    print(
        "\n| route | result | worst error / bound | timed work | ms | eager ms | speed-up |\n"
        + "|---" * 7
        + "|",
        flush=True,
    )
    failed = []
    for route in device_routes(device):
        if route in plans.avoided():
            print(f"| {route} | avoided by {plans.AVOID} | | | | | |")
            continue
        line, passed = _row(route, device, not args.no_timing)
        print(line, flush=True)
        if not passed:
            failed.append(route)
    if avoidable := [route for route in failed if route != "torch"]:
        print(
            f"\nTo keep clear of what failed, set {plans.AVOID}={','.join(avoidable)} and report this table."
        )
    if "torch" in failed:
        print(
            "\nThe route in plain torch ops failed. No setting avoids it: use another device, and report "
            "this table."
        )
    if args.tune and (failed or device.type != "cuda"):
        print("Nothing was tuned." if failed else "Nothing was tuned: only a GPU has tile shapes to choose.")
    elif args.tune:
        from .tune import tune

        tune(device, args.seconds)
    if failed:
        sys.exit(1)
