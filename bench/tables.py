"""Writes the tables in the README and the docs from the results: `python -m bench.tables`."""

import json
import re
from pathlib import Path
from typing import Any

from .iteration import OURS, PLAIN
from .report import ceiling_share, fastest_rival, overview, table, timed, verdict

ROOT = Path(__file__).parent.parent
LEADING_CALLS = {
    "cmmd, diagonal W, 64 × 3072": "`cmmd` of 64 CIFAR-10 images, with codes far apart, as in the paper",
    "cmmd, dense W, 64 × 3072": "the same, with conditions close together",
    "mmd2, 2048 × 3,": "`mmd2` of 2,048 points in 3 dimensions",
}


def _speed_ups(cases: list[dict[str, Any]]) -> str:
    rows = [
        [
            case["name"].removesuffix(", value and gradient").removesuffix(", value"),
            case["results"]["fastmmd"]["ms"],
            ceiling_share(case),
            fastest_rival(case),
            f"{case['ratio']:.2f}×",
            verdict(case),
        ]
        for case in cases
        if case["ratio"]
    ]
    return table(["problem", "fastmmd, ms", "of ceiling", "fastest rival", "speed-up", "target"], rows)


def _gains(cases: list[dict[str, Any]]) -> str:
    """Each contender's time, memory and error on the README's calls."""
    rows = [
        [call * (name == "fastmmd"), name, result["ms"], result["megabytes"], f"{result['errors'][1]:.0e}"]
        for start, call in LEADING_CALLS.items()
        for case in cases
        if case["name"].startswith(start)
        for name, result in case["results"].items()
        if name in ("fastmmd", "torch.compile", "eager")
    ]
    return table(["value and gradient", "by", "ms", "peak MB", "gradient's error"], rows)


def _iterations(records: list[dict[str, Any]]) -> str:
    rows = []
    for preset in dict.fromkeys(record["preset"] for record in records):
        loops = {record["loop"]: record for record in records if record["preset"] == preset}
        ours, plain = loops[OURS], loops[PLAIN]
        rows.append([preset, timed(ours), timed(plain), f"{plain['ms'] / ours['ms']:.2f}×"])
    return table(["preset", "ours, ms (quartiles, turns)", "plain loop, ms", "speed-up"], rows)


def sections() -> dict[str, str]:
    """Each has a table for every device that has measured it."""
    parts: dict[str, list[str]] = {
        name: [] for name in ("gains", "headline", "reports", "missed", "named", "iterations")
    }
    for path in sorted(ROOT.glob("bench/results/*/results.json")):
        run = json.loads(path.read_text())
        folder = f"../bench/results/{path.parent.name}"
        device = run["environment"]["device"]
        missed = sorted(
            (case for case in run["drawn"] if "missed" in verdict(case)), key=lambda case: case["ratio"]
        )
        if run["drawn"]:
            parts["headline"] += [overview(run["drawn"]), f"Measured on: {device}."]
            parts["reports"] += [
                f"![Speed-up against size]({folder}/drawn.png)",
                f"[The full report for {device}]({folder}/report.md), drawn with seed {run['seed']}.",
            ]
            parts["missed"] += [f"{device}:", _speed_ups(missed)]
        if run["ops"]:
            parts["gains"] += [
                _gains(run["ops"]),
                f"Measured on: {device}.",
            ]
            parts["named"] += [f"{device}:", _speed_ups(run["ops"])]
        if run["iterations"]:
            parts["iterations"] += [f"[{device}]({folder}/report.md):", _iterations(run["iterations"])]
    return {name: "\n\n".join(texts) for name, texts in parts.items()}


def pages() -> dict[Path, str]:
    """Each page as it should be."""
    generated = sections()
    return {
        page: re.sub(
            r"(<!-- (\w+) -->\n).*?(<!-- end -->)",
            lambda match: f"{match[1]}{generated[match[2]]}\n{match[3]}",
            page.read_text(encoding="utf-8"),
            flags=re.DOTALL,
        )
        for page in (ROOT / "README.md", ROOT / "docs" / "benchmarks.md")
    }


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
