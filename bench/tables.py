"""Writes the tables in the README and the docs from the results: `python -m bench.tables`."""

import json
import re
import statistics
from pathlib import Path
from typing import Any

from .iteration import OURS, PLAIN
from .report import table, verdict, with_gradients

ROOT = Path(__file__).parent.parent
HEADLINES = (
    "mmd2, 32 × 8, random, value and gradient",
    "mmd2, 1024 × 3072, images, value and gradient",
    "mmd2, 4096 × 64, random, value and gradient",
    "mmd2, energy, 2048 × 64, random, value and gradient",
    "cmmd, cached dense W, 64 × 3072, images, value and gradient",
    "rbf_gram, 2048 × 256, random, value and gradient",
)


def _span(numbers: list[float], unit: str) -> str:
    low, high = (
        f"{number:.3g}" if unit != "×" else f"{number:.2f}" for number in (min(numbers), max(numbers))
    )
    return f"{low}{unit}" if low == high else f"{low}–{high}{unit}"


def sections() -> dict[str, str]:
    runs = {
        path.parent.name: json.loads(path.read_text())
        for path in sorted(ROOT.glob("bench/results/*/results.json"))
    }
    processors = [run for run in runs.values() if run["environment"]["kind"] == "cpu"]
    names = [run["environment"]["device"] for run in processors]

    def measured(name: str) -> list[dict[str, Any]]:
        return [case for run in processors for case in run["ops"] if case["name"] == name]

    headline = [
        [
            name.removesuffix(", value and gradient"),
            _span([c["results"]["fastmmd"]["ms"] for c in cases], " ms"),
            _span([c["ratio"] for c in cases], "×"),
        ]
        for name in HEADLINES
        if (cases := measured(name))
    ]
    means = [
        statistics.geometric_mean(case["ratio"] for case in with_gradients(run["ops"])) for run in processors
    ]
    headline.append(
        [
            f"geometric mean of all {len(with_gradients(processors[0]['ops']))} such rows",
            "",
            _span(means, "×"),
        ]
    )
    missed = [
        [
            run["environment"]["device"],
            case["name"],
            case["rival"],
            f"{case['ratio']:.2f}×",
            f"{case['target']:g}×",
        ]
        for run in runs.values()
        for case in run["ops"]
        if "missed" in verdict(case)
    ]
    loops = [
        [
            run["environment"]["device"],
            preset,
            times[OURS],
            times[PLAIN],
            f"{times[PLAIN] / times[OURS]:.2f}×",
        ]
        for run in runs.values()
        for preset in dict.fromkeys(record["preset"] for record in run["iterations"])
        if (
            times := {
                record["loop"]: record["ms"] for record in run["iterations"] if record["preset"] == preset
            }
        )
    ]
    summary = table(["value and gradient", "fastmmd", "over the fastest rival"], headline)
    links = [
        f"- [{run['environment']['device']}](../bench/results/{name}/report.md)" for name, run in runs.items()
    ]
    return {
        "headline": f"{summary}\n\nMeasured on: {'; '.join(names)}.",
        "reports": "\n".join(links),
        "missed": table(["device", "row", "fastest rival", "speed-up", "target"], missed),
        "iterations": table(["device", "preset", "ours, ms", "plain loop, ms", "speed-up"], loops),
    }


def pages() -> dict[Path, str]:
    """Each page as it should be."""
    generated = sections()
    return {
        page: re.sub(
            r"(<!-- (\w+) -->\n).*?(<!-- end -->)",
            lambda found: f"{found[1]}{generated[found[2]]}\n{found[3]}",
            page.read_text(encoding="utf-8"),
            flags=re.DOTALL,
        )
        for page in (ROOT / "README.md", ROOT / "docs" / "benchmarks.md")
    }


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
