"""Everything that needs a card, within eight minutes: tests, a tile sweep, the report, compute-sanitizer.

Each stage is a process with a time limit and a log, so one failure does not stop the rest.
Without a card it rehearses the same stages on CPU.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parent.parent
TOTAL_SECONDS = 465


class Stage(NamedTuple):
    name: str
    seconds: float
    command: list[str]


def stages(folder: Path, cuda: bool) -> list[Stage]:
    python = [sys.executable, "-m"]
    pytest = [*python, "pytest", "-q", "-p", "no:cacheprovider"]
    parallel = ["-n", str(min(8, os.cpu_count() or 1))] if importlib.util.find_spec("xdist") else []
    selected = (
        ["tests/library", "tests/training/test_step.py", "-k", "not compiles_for"]
        if cuda
        else ["tests/library/test_cases.py"]
    )
    planned = [
        Stage("tests", 140, [*pytest, *parallel, *selected]),
        Stage("sweep", 80, [*python, "bench.sweep", "--seconds", "65", "--out", str(folder / "sweep.json")]),
        Stage(
            "report",
            215,
            [*python, "bench", "--seconds", "180", "--out", str(folder), *([] if cuda else ["--quick"])],
        ),
    ]
    if cuda and (sanitizer := shutil.which("compute-sanitizer")):
        checked = [*pytest, "tests/library/test_kernels.py", "-k", "reaches_its_kernels"]
        planned.append(
            Stage("sanitizer", 90, [sanitizer, "--tool", "memcheck", "--error-exitcode", "1", *checked])
        )
    return planned


def run_stage(stage: Stage, folder: Path, seconds: float, environment: dict[str, str]) -> str:
    with (folder / f"{stage.name}.log").open("w") as log:
        process = subprocess.Popen(
            stage.command, stdout=log, stderr=log, cwd=ROOT, env=environment, start_new_session=True
        )
        try:
            return "passed" if process.wait(seconds) == 0 else "failed"
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:  # Its workers must not keep the device busy while the next stage is timed.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    folder, cuda = parser.parse_args(argv).out.absolute(), torch.cuda.is_available()
    folder.mkdir(parents=True, exist_ok=True)
    if not cuda:
        print("No CUDA device: this is a rehearsal on CPU, and measures no GPU figure.", flush=True)
    deadline, outcomes = time.monotonic() + TOTAL_SECONDS, {}
    for stage in stages(folder, cuda):
        # Without a caching allocator, the sanitizer sees each tensor's true bounds.
        environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if stage.name == "sanitizer" else {}
        environment = {**os.environ, **environment, "TRITON_INTERPRET": "0" if cuda else "1"}
        outcomes[stage.name] = run_stage(
            stage, folder, min(stage.seconds, deadline - time.monotonic()), environment
        )
        (folder / "summary.json").write_text(json.dumps({"rehearsal": not cuda, **outcomes}, indent=1) + "\n")
        lines = (folder / f"{stage.name}.log").read_text(errors="replace").splitlines()
        print(f"== {stage.name}: {outcomes[stage.name]}", *lines[-12:], sep="\n", flush=True)
    print(f"results: {folder}")
    sys.exit(any(outcome != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
