"""Turns a results file into Markdown and plots."""

import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from .iteration import OURS, PHASES, PLAIN, PLAIN_WITH_OUR_LOSS
from .ops import OPS_ONLY

PAPER_MS = 250
METHOD = (
    "Times are medians in ms, with quartiles and the number of samples. Contenders take turns on rotating "
    "inputs; a rival far behind the others is timed once. Gradients are in the generated set. Memory is the "
    "peak beyond the inputs. Errors are relative, in norm, to fastmmd's float64 path, which the tests hold "
    "to the reference formulas. The ceiling share is the time that the needed products or memory traffic "
    "would take at the rates above, over the time taken; it leaves out the exponentials, which dominate at "
    "small D."
)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
    return "–" if value is None else str(value)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join(
        "| " + " | ".join(map(_cell, row)) + " |" for row in (header, ["---"] * len(header), *rows)
    )


def _time(result: dict[str, Any]) -> str:
    middle, low, high = (_cell(result[key]) for key in ("ms", "ms_low", "ms_high"))
    return middle if result["samples"] == 1 else f"{middle} ({low}–{high}, {result['samples']})"


def verdict(case: dict[str, Any]) -> str:
    if case["ratio"] is None:
        return "no rival ran"
    if case["target"] is None:
        return "**slower**" if case["ratio"] < 1 else ""
    limit = case["most_ms"]
    met = case["ratio"] >= case["target"] and (limit is None or case["results"]["fastmmd"]["ms"] <= limit)
    met = met and case.get("workspace", 0) <= (case.get("most_megabytes") or math.inf)
    return (
        f"{case['target']:g}×{'' if limit is None else f' and {limit} ms'}: {'met' if met else '**missed**'}"
    )


def _ratio_without_loops(case: dict[str, Any]) -> float | None:
    results = case["results"]
    return (
        results[case["rival"]]["ms"] / results[OPS_ONLY]["ms"]
        if case["rival"] and OPS_ONLY in results
        else None
    )


def with_gradients(cases: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [case for case in cases if case["gradient"] and case["ratio"]]


def _ops(cases: list[dict[str, Any]], kind: str) -> list[str]:
    loops = any(OPS_ONLY in case["results"] for case in cases)
    rows = [
        (
            c["name"],
            ", ".join(c["routes"]),
            c["results"]["fastmmd"]["ms"],
            c["rival"] and c["rival"] + " (**wrong result**)" * c["results"][c["rival"]]["wrong"],
            c["rival"] and c["results"][c["rival"]]["ms"],
            c["ratio"],
            verdict(c),
            *([_ratio_without_loops(c)] if loops else []),
        )
        for c in cases
    ]
    header = ["case", "routes", "fastmmd ms", "rival", "rival ms", "speed-up", "target"]
    parts = ["## Ops", table(header + ["speed-up without C++"] * loops, rows)]
    headline = with_gradients(cases)
    if headline and kind == "cpu":
        mean = statistics.geometric_mean(case["ratio"] for case in headline)
        parts.append(
            f"Geometric mean over the {len(headline)} rows with a gradient: **{mean:.2f}×** (target 2×)."
        )
        if loops:
            mean = statistics.geometric_mean(filter(None, map(_ratio_without_loops, headline)))
            parts[-1] += f" Without the C++ loops it is {mean:.2f}×."
    if kind == "cpu" and not any(OPS_ONLY in case["results"] for case in cases):
        parts.append("fastmmd's optional C++ loops were not built.")
    parts += [case["note"] for case in cases if case["note"]]
    details = [
        (
            case["name"] if name == "fastmmd" else "",
            name,
            _time(r),
            r["megabytes"],
            *[*r["errors"], None][:2],
            f"{r['ceiling_share']:.1%}",
        )
        for case in cases
        for name, r in case["results"].items()
    ]
    header = ["case", "contender", "ms", "MB", "value error", "gradient error", "of ceiling"]
    parts += ["![Speed-up in each case](ops.png)", "### Every contender", METHOD, table(header, details)]
    absent = sorted({f"{name} ({why})" for case in cases for name, why in case["left_out"].items()})
    return [*parts, "Left out: " + "; ".join(absent) + "."] if absent else parts


def _saving(before: dict[str, Any], after: dict[str, Any]) -> str:
    saved = before["ms"] - after["ms"]
    noise = max(record["ms_high"] - record["ms_low"] for record in (before, after))
    return f"{'saves' if saved >= 0 else 'costs'} {abs(saved):,.1f} ms" + " (within noise)" * (
        abs(saved) < noise
    )


def _iterations(records: list[dict[str, Any]], device: str) -> list[str]:
    rows = [(r["preset"], r["loop"], _time(r), *r["phases_ms"], r["megabytes"]) for r in records]
    parts = [
        "## Training iteration",
        "64 images of 32×32×3. A flag stands for our loop with that flag. fastmmd forms its gradient "
        "in the loss phase. On CUDA the phases wait for the device and run without a graph, so they add up "
        "to more than the whole. Memory covers building the model and its first step.",
        table(["preset", "loop", "ms", *PHASES, "MB"], rows),
    ]
    for preset in dict.fromkeys(record["preset"] for record in records):
        loops = {record["loop"]: record for record in records if record["preset"] == preset}
        plain, between, ours = (loops[name] for name in (PLAIN, PLAIN_WITH_OUR_LOSS, OURS))
        parts.append(
            f"`{preset}`: {plain['ms'] / ours['ms']:.2f}× the plain loop. Changing the loss alone "
            f"{_saving(plain, between)}, and the rest of our step {_saving(between, ours)}."
        )
        if preset == "paper":
            parts.append(
                f"The `paper` preset takes **{ours['ms']:,.1f} ms** on {device}; the paper reports "
                f"**{PAPER_MS} ms** on an RTX 2080 Ti. The hardware differs, and the model is our "
                "reconstruction of one whose widths were not published. Its loops are too large to take "
                "turns, so drift in the machine's speed enters their differences: the plain loop's loss "
                f"phase is only {plain['phases_ms'][PHASES.index('loss')]:,.1f} ms."
            )
    return [*parts, "![Time in each phase](iteration.png)"]


def markdown(results: dict[str, Any]) -> str:
    machine, peak = results["environment"], results["ceilings"]
    parts = [
        f"# Benchmarks on {machine['device']}",
        f"`{results['command']}`, with "
        + ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
        + ". "
        f"Measured ceilings: {peak['gflops']:,.0f} GFLOP/s in float32 products, "
        f"{peak['gigabytes_per_second']:,.0f} GB/s in copies. "
        f"Images: {results['images']}.",
    ]
    if results["ops"]:
        parts += _ops(results["ops"], machine["kind"])
    if results["scaling"]:
        rows = [(f"{record['rows']:,}", _time(record), record["megabytes"]) for record in results["scaling"]]
        parts += ["## Scaling", "`mmd2` with its gradient at D = 64.", table(["n", "ms", "MB"], rows)]
    if results["iterations"]:
        parts += _iterations(results["iterations"], machine["device"])
    if results["loss_curves"]:
        parts += [
            "## Loss under each switch",
            "The mean over the last quarter of a short run. Other seeds show the noise.",
        ]
        parts.append(
            table(["run", "loss"], [(name, f"{loss:.4g}") for name, loss in results["loss_curves"].items()])
        )
    if results["failures"]:
        parts += [
            "## Not measured",
            "\n".join(f"- {name}: {why}" for name, why in results["failures"].items()),
        ]
    return "\n\n".join(parts) + "\n"


def plot(results: dict[str, Any], folder: Path) -> None:
    from matplotlib.figure import Figure

    if cases := [case for case in results["ops"] if case["ratio"]][::-1]:
        figure = Figure(figsize=(9, 1 + 0.25 * len(cases)), layout="constrained")
        figure.suptitle(results["environment"]["device"])
        axes = figure.add_subplot(xscale="log", xlabel="rival's time / fastmmd's time")
        ratios = [case["ratio"] for case in cases]
        colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
        bars = axes.barh(
            [case["name"] for case in cases], [ratio - 1 for ratio in ratios], left=1, color=colours
        )
        axes.bar_label(bars, [f"{ratio:.2f}×" for ratio in ratios], padding=2, fontsize=8)
        axes.set_xlim(min(*ratios, 1) / 1.6, max(*ratios, 1) * 1.6)
        axes.tick_params(axis="y", labelsize=8)
        figure.savefig(folder / "ops.png")
    if presets := list(dict.fromkeys(record["preset"] for record in results["iterations"])):
        figure = Figure(figsize=(9, 2 * len(presets)), layout="constrained")
        for index, preset in enumerate(presets):
            axes = figure.add_subplot(len(presets), 1, index + 1, xlabel=f"ms, {preset} preset")
            records = [record for record in results["iterations"] if record["preset"] == preset][::-1]
            for phase, name in enumerate(PHASES):
                starts = [sum(record["phases_ms"][:phase]) for record in records]
                axes.barh(
                    [r["loop"] for r in records],
                    [r["phases_ms"][phase] for r in records],
                    left=starts,
                    label=name,
                )
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
        figure.savefig(folder / "iteration.png")
