"""Turns a results file into Markdown and plots."""

import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fastmmd_train._timing import PAPER_DEVICE, PAPER_SECONDS

from .draw import MEAN_TARGET, OPS, TARGET
from .iteration import OURS, PHASES, PLAIN, PLAIN_WITH_OUR_LOSS

LARGE_FLOPS = 1e9  # From here, a problem's products should set its time.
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


def timed(result: dict[str, Any]) -> str:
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


def overview(drawn: list[dict[str, Any]]) -> str:
    """The table of the random draw: each op, and all together."""

    def row(name: str, cases: list[dict[str, Any]]) -> list[Any]:
        ratios = [case["ratio"] for case in cases]
        speed_ups = [f"{ratio:.2f}×" for ratio in (statistics.geometric_mean(ratios), min(ratios))]
        under = [sum(ratio < bound for ratio in ratios) for bound in (TARGET, 1)]
        return [name, len(cases), *speed_ups, *under]

    by_op = {op: [case for case in drawn if case["op"] == op] for op in OPS}
    rows = [row(f"`{op}`", cases) for op, cases in by_op.items() if cases] + [row("**all**", drawn)]
    return table(
        ["value and gradient", "problems", "geometric mean", "worst", f"under {TARGET}×", "slower"], rows
    )


def ceiling_share(case: dict[str, Any]) -> str | None:
    """Only the losses have their products counted closely."""
    large = case["gradient"] and case["flops"] >= LARGE_FLOPS
    return f"{case['results']['fastmmd']['ceiling_share']:.0%}" if large else None


def fastest_rival(case: dict[str, Any]) -> str | None:
    if case["rival"] and case["results"][case["rival"]]["wrong"]:
        return f"{case['rival']} (**wrong result**)"
    return case["rival"]


def _ops(cases: list[dict[str, Any]]) -> list[str]:
    rows = [
        (
            case["name"],
            ", ".join(case["routes"]),
            case["results"]["fastmmd"]["ms"],
            ceiling_share(case),
            fastest_rival(case),
            case["rival"] and case["results"][case["rival"]]["ms"],
            case["ratio"],
            verdict(case),
        )
        for case in cases
    ]
    header = ["case", "routes", "fastmmd ms", "of ceiling", "rival", "rival ms", "speed-up", "target"]
    return [table(header, rows), *(case["note"] for case in cases if case["note"])]


def _every_contender(cases: list[dict[str, Any]]) -> list[str]:
    details = [
        (
            case["name"] if name == "fastmmd" else "",
            name,
            timed(r),
            r["megabytes"],
            *[*r["errors"], None][:2],
            f"{r['ceiling_share']:.1%}" if case["gradient"] else None,
        )
        for case in cases
        for name, r in case["results"].items()
    ]
    header = ["case", "contender", "ms", "MB", "value error", "gradient error", "of ceiling"]
    parts = ["## Every contender", METHOD, table(header, details)]
    absent = sorted({f"{name} ({why})" for case in cases for name, why in case["left_out"].items()})
    return [*parts, "Left out: " + "; ".join(absent) + "."] if absent else parts


def _saving(before: dict[str, Any], after: dict[str, Any]) -> str:
    saved = before["ms"] - after["ms"]
    noise = max(record["ms_high"] - record["ms_low"] for record in (before, after))
    return f"{'saves' if saved >= 0 else 'costs'} {abs(saved):,.1f} ms" + (
        " (within noise)" if abs(saved) < noise else ""
    )


def _iterations(records: list[dict[str, Any]], device: str) -> list[str]:
    rows = [(r["preset"], r["loop"], timed(r), *r["phases_ms"], r["megabytes"]) for r in records]
    parts = [
        "## Training iteration",
        "64 images of 32×32×3. The loops take turns. A flag stands for our loop with that flag. fastmmd "
        "forms its gradient in the loss phase. On CUDA the phases wait for the device and run without a "
        "graph, so they add up to more than the whole. Memory covers building the model and its first step.",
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
                f"**{1000 * PAPER_SECONDS:.0f} ms** on {PAPER_DEVICE}. The hardware differs, and the model "
                "is our reconstruction of one whose widths were not published."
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
    if results["drawn"]:
        parts += [
            "## Problems drawn at random",
            f"Seed {results['seed']}. The targets are {TARGET}× for every problem and {MEAN_TARGET:g}× for "
            "the mean.",
            overview(results["drawn"]),
            "![Speed-up against size](drawn.png)",
            *_ops(sorted(results["drawn"], key=lambda case: case["ratio"])),
        ]
    if results["ops"]:
        parts += ["## Named rows", *_ops(results["ops"])]
    if results["scaling"]:
        rows = [(record["name"], timed(record), record["megabytes"]) for record in results["scaling"]]
        parts += ["## Scaling", table(["case", "ms", "MB"], rows)]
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
    if cases := results["drawn"] + results["ops"]:
        parts += _every_contender(cases)
    if results["failures"]:
        parts += [
            "## Not measured",
            "\n".join(f"- {name}: {why}" for name, why in results["failures"].items()),
        ]
    return "\n\n".join(parts) + "\n"


def plot(results: dict[str, Any], folder: Path) -> None:
    from matplotlib.figure import Figure

    if drawn := results["drawn"]:
        figure = Figure(figsize=(8, 4.5), layout="constrained")
        ratios = [case["ratio"] for case in drawn]
        mean = statistics.geometric_mean(ratios)
        slower = sum(ratio < 1 for ratio in ratios) / len(ratios)
        axes = figure.add_subplot(
            xscale="log",
            yscale="log",
            xlabel="size: rows² × features",
            ylabel="speed-up over the fastest rival",
            title=f"{results['environment']['device']}\n"
            f"{len(drawn)} random problems: mean {mean:.2f}×, worst {min(ratios):.2f}×, {slower:.0%} slower",
        )
        for op, marker in zip(OPS, "os^DvPX*", strict=True):
            cases = [case for case in drawn if case["op"] == op]
            axes.scatter(
                [case["size"] for case in cases], [case["ratio"] for case in cases], marker=marker, label=op
            )
        axes.axhline(1, color="black", linewidth=1)
        axes.axhline(mean, color="grey", linewidth=1, linestyle="--", label="geometric mean")
        ticks = [
            2.0**power
            for power in range(math.floor(math.log2(min(*ratios, 1))), math.ceil(math.log2(max(ratios))) + 1)
        ]
        axes.set_yticks(ticks, [f"{tick:g}×" for tick in ticks])
        axes.set_yticks([], minor=True)
        figure.legend(loc="outside right center")
        figure.savefig(folder / "drawn.png")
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
