"""Everything that needs a GPU, the most valuable first. Each stage keeps its results as they come.

A stage is a process with a time limit and a log, so one failure does not stop the rest. Without a GPU, it
rehearses the stages on CPU.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parent.parent
GRACE_SECONDS = 10  # between Ctrl-C, on which every stage saves what it has, and the kill


class Stage(NamedTuple):
    name: str
    seconds: float
    command: list[str] | str  # or why it cannot run


def stages(folder: Path, cuda: bool, data: Path | None) -> list[Stage]:
    python = [sys.executable, "-u", "-m"]
    pytest = [*python, "pytest", "-v", "-p", "no:cacheprovider", "-m", "gpu"]
    parallel = ["-n", str(min(8, os.cpu_count() or 1))] if importlib.util.find_spec("xdist") else []
    tests = ["tests"] if cuda else ["tests/losses/test_cases.py"]
    targets = [*python, "bench", "--targets" if cuda else "--quick", "--out"]
    train = [
        *python,
        "fastmmd_train",
        "cifar10",
        "--data",
        str(data),
        "--out",
        str(folder / "cifar10"),
        "--overwrite",
    ]
    sanitizer = shutil.which("compute-sanitizer")
    checked = [*pytest, "tests/engine/test_triton.py", "-k", "reaches_its_kernels"]
    return [
        Stage("check", 180, [*python, "fastmmd", "check"]),
        Stage("tests", 240, [*pytest, *parallel, *tests]),
        Stage("targets", 300, [*targets, str(folder / "targets")]),
        Stage(
            "cifar10",
            150,
            [*train, "--minutes", "1.5", "--backend", "triton" if cuda else "torch"]
            if data
            else "give DATA=PATH",
        ),
        Stage(
            "sanitizer",
            120,
            [sanitizer, "--tool", "memcheck", "--error-exitcode", "1", *checked]
            if sanitizer and cuda
            else "it needs a GPU and compute-sanitizer",
        ),
        Stage("tune", 420, [*python, "fastmmd", "check", "--no-timing", "--tune", "--seconds", "300"]),
        Stage("tuned-targets", 200, [*targets, str(folder / "tuned-targets")]),
    ]


def run_stage(stage: Stage, folder: Path, environment: dict[str, str]) -> str:
    if isinstance(stage.command, str):
        return f"not run: {stage.command}"
    with (log_path := folder / f"{stage.name}.log").open("w") as log:
        process = subprocess.Popen(
            stage.command,
            stdout=log,
            stderr=log,
            cwd=ROOT,
            env=environment,
            start_new_session=True,
            # A script's background job ignores Ctrl-C, and would pass that on.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        try:
            outcome = "passed" if process.wait(stage.seconds) == 0 else "failed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:  # Its workers must not keep the device busy while the next stage is timed.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    lines = log_path.read_text(errors="replace").splitlines()
    print(*lines[-25:], sep="\n")
    counts = Counter(
        found[1].lower()
        for line in lines
        if "%]" in line and (found := re.search(r"\b(PASSED|FAILED|ERROR|SKIPPED)\b", line))
    )
    outcome = "incomplete" if outcome == "passed" and counts["skipped"] else outcome
    return outcome + (
        f" ({', '.join(f'{count} {kind}' for kind, count in counts.items())})" if counts else ""
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", help="only these (default: all)")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--data", type=Path, help="CIFAR-10, as the trainer takes it")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="end within this time")
    args = parser.parse_args(argv)
    cuda = torch.cuda.is_available()
    folder = args.out.absolute()
    deadline = time.monotonic() + args.seconds - GRACE_SECONDS
    planned = stages(folder, cuda, args.data and args.data.absolute())
    if unknown := set(args.stages) - {stage.name for stage in planned}:
        parser.error(
            f"there is no stage {unknown.pop()}; there are {', '.join(stage.name for stage in planned)}"
        )
    folder.mkdir(parents=True, exist_ok=True)
    if not cuda:
        print("No CUDA device: this is a rehearsal on CPU, and measures no GPU figure.", flush=True)
    summary, outcomes = folder / "summary.json", {}
    earlier = json.loads(summary.read_text()) if args.stages and summary.exists() else {}
    for stage in (stage for stage in planned if stage.name in (args.stages or [stage.name])):
        # The tuning is saved beside the results, where the last stage reads it and the others do not.
        environment = {
            **os.environ,
            "FASTMMD_CACHE": str(folder / ("tuning" if "tune" in stage.name else "no-tuning")),
        }
        environment["TRITON_INTERPRET"] = "0" if cuda or stage.name != "check" else "1"
        if stage.name == "sanitizer":  # Without a caching allocator, it sees each tensor's true bounds.
            environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        left = deadline - time.monotonic()
        stage = stage._replace(
            seconds=min(stage.seconds, left), command=stage.command if left > 0 else "no time was left"
        )
        outcomes[stage.name] = run_stage(stage, folder, environment)
        summary.write_text(json.dumps({"rehearsal": not cuda, **earlier, **outcomes}, indent=1) + "\n")
        print(f"== {stage.name}: {outcomes[stage.name]}", flush=True)
    print(f"results: {folder}")
    sys.exit(any(not outcome.startswith("passed") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
