"""Times one case: contenders take turns, on inputs that rotate."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastmmd._engine.recorder import recording
from fastmmd_train._step import capture, on_side_stream

from .case import Case, Function
from .cases import Catalogue
from .measure import peak_megabytes, seconds, summary
from .regimes import relative_error

ROUNDS = 45
WRONG = 1e-2  # a relative error past this is no matter of rounding
SAMPLE_SECONDS = 0.02  # short calls are repeated for this long, as in a training loop


def _runner(case: Case, call: Function, inputs: list[tuple[Tensor, ...]]) -> Callable[[], Any]:
    calls: list[Callable[[], Any]] = [functools.partial(call, given) for given in inputs]
    if case.graphed:
        for work in calls * 2:
            on_side_stream(work)
        calls = [capture(work) for work in calls]
    turns = itertools.cycle(calls)
    return lambda: next(turns)()


def run_case(
    case: Case, device: torch.device, ceilings: dict[str, float], budget: float, compiled: bool = True
) -> dict[str, Any]:
    """`budget` is about how many seconds each contender may spend on timed calls."""
    inputs = [case.inputs(seed) for seed in range(4 if case.rows <= 512 else 2 if case.rows <= 2048 else 1)]
    truth = case.call(case.ours, tuple(tensor.double() for tensor in inputs[0]))
    moved = sum(tensor.nbytes for tensor in inputs[0]) + sum(4 * tensor.numel() for tensor in truth)
    least = max(case.flops / ceilings["gflops"], moved / ceilings["gigabytes_per_second"]) / 1e9
    functions, left_out = case.contenders(compiled)
    if device.type == "cuda":  # A named backend runs or raises, so nothing else can be timed as ours.
        functions["fastmmd"] = functools.partial(case.ours, backend="triton")
    calls = {name: functools.partial(case.call, function) for name, function in functions.items()}
    rivals = set(functions) - {"fastmmd"}
    results: dict[str, dict[str, Any]] = {}
    runners, samples = {}, {}
    routes: list[str] = []
    for name, call in calls.items():
        try:
            with recording() as events:
                outputs = call(inputs[0])  # also compiles and warms up
            routes = routes or [event for event in events if not event.startswith("triton:")]
            runners[name] = runner = _runner(case, call, inputs)
            first: list[float] = []
            megabytes = peak_megabytes(lambda: first.append(seconds(runner, device)), device)  # noqa: B023
        # One rival's failure, such as running out of memory, must not end the run.
        except Exception as error:
            if name not in rivals:
                raise
            runners.pop(name, None)
            left_out[name] = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:120]}"
            continue
        errors = [
            None if got is None else relative_error(got, want)
            for got, want in zip(outputs, truth, strict=True)
        ]
        results[name], samples[name] = {"megabytes": megabytes, "errors": errors}, first
        results[name]["wrong"] = not all(error is None or error < WRONG for error in errors)
        del outputs

    # The first timing, taken with cold memory, only sets the pace; it stands if there is time for no other.
    pace = {name: times[0] for name, times in samples.items()}
    slowest_of_note = 4 * min((pace[name] for name in pace if name in rivals), default=1e9)
    for turn in range(ROUNDS):
        for name, runner in runners.items():
            rounds = budget / max(pace[name], SAMPLE_SECONDS)
            rounds = max(rounds, 5 if pace[name] < 1 else 1 if pace[name] < 10 else 0)
            if turn < int(rounds) and (name not in rivals or pace[name] < max(slowest_of_note, 0.1)):
                samples[name].append(seconds(runner, device, max(1, int(SAMPLE_SECONDS / pace[name]))))
    for name, result in results.items():
        result |= summary(samples[name][1:] or samples[name])
        result["ceiling_share"] = 1e3 * least / result["ms"]

    times = {name: result["ms"] for name, result in results.items() if name in rivals}
    rival = case.versus if case.versus in times else min(times, key=times.__getitem__, default=None)
    ratio = rival and times[rival] / results["fastmmd"]["ms"]
    record: dict[str, Any] = {
        "name": case.name,
        "target": case.target,
        "most_ms": case.most_ms,
        "note": case.note,
        "op": case.op.partition(",")[0],
        "flops": case.flops,
        "size": case.rows**2 * case.features * (case.batch[0] if case.batch else 1),
    }
    record |= {
        "most_megabytes": case.most_megabytes,
        "gradient": case.gradient,
        "routes": sorted(set(routes)),
    }
    if (megabytes := results["fastmmd"]["megabytes"]) is not None:
        record["workspace"] = max(0.0, megabytes - sum(4 * tensor.numel() for tensor in truth) / 1e6)
    return record | {"results": results, "left_out": left_out, "rival": rival, "ratio": ratio}


def scaling(device: torch.device, rows: int, searched_rows: int = 50_000) -> list[dict[str, Any]]:
    """At n and 10n, time should grow at most a hundredfold, and memory tenfold."""
    catalogue, records = Catalogue(device), []
    for case, repeats in (
        (catalogue.mmd2(rows, 64), 3),
        (catalogue.mmd2(10 * rows, 64), 1),
        (catalogue.precision_recall(searched_rows), 1),
    ):
        work = functools.partial(case.call, case.ours, case.inputs(0))
        times: list[float] = []
        for _ in range(repeats):
            megabytes = peak_megabytes(lambda: times.append(seconds(work, device)), device)  # noqa: B023
        records.append({"name": case.name, "megabytes": megabytes, **summary(times)})
    return records
