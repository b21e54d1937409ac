"""Benchmarks this device, and writes results.json, report.md and plots."""

import argparse
import json
import re
import secrets
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import iteration, ops, report
from .case import Case
from .cases import Catalogue
from .draw import draw
from .measure import ceilings, environment

Job = tuple[str, str, Callable[[], Any]]  # name, section of the results, work


def _jobs(args: argparse.Namespace, device: torch.device, peak: dict[str, float]) -> list[Job]:
    catalogue = Catalogue(device, args.data)
    cuda = device.type == "cuda"

    def loops(preset: str, rounds: int, switches: bool) -> Job:
        return (
            f"iteration, {preset}",
            "iterations",
            partial(iteration.compare_loops, preset, device, rounds, switches),
        )

    def timed(section: str, case: Case, budget: float, compiled: bool = True) -> Job:
        return case.name, section, partial(ops.run_case, case, device, peak, budget, compiled)

    if args.targets:
        jobs = [*(timed("ops", case, 0.5) for case in catalogue.gpu_targets()), loops("paper", 3, False)]
    elif args.quick:  # Compiling takes most of the time, so only the first case has that rival.
        jobs = [loops("small", 10, False)]
        jobs += [timed("ops", case, 0.5, index == 0) for index, case in enumerate(catalogue.quick())]
    else:
        paper = loops("paper", 3, False)
        jobs = [paper] if cuda else []
        jobs += [timed("drawn", case, 0.5) for case in draw(args.seed, args.problems, device, args.data)]
        jobs += [timed("ops", case, 0.5 if cuda else 1.0) for case in catalogue.full()]
        jobs += [loops("tiny", 100, False), loops("small", 40, True), *([] if cuda else [paper])]
        jobs.append(("scaling", "scaling", partial(ops.scaling, device, 16_384 if cuda else 4096)))
        curves = partial(iteration.loss_curves, "small" if cuda else "tiny", device, 200)
        jobs.append(("loss curves", "loss_curves", curves))
    return [job for job in jobs if re.search(args.only, job[0])]


def _merged(earlier: Any, measured: Any, section: str) -> Any:
    """A record that is measured again keeps its place."""
    if section == "loss_curves":
        return measured
    records = earlier + ([measured] if isinstance(measured, dict) else measured)
    return list({tuple(map(record.get, ("name", "preset", "loop"))): record for record in records}.values())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few cases, in under two minutes")
    parser.add_argument("--targets", action="store_true", help="only the targets for a GPU")
    parser.add_argument("--problems", type=int, default=80, help="how many to draw (default: 80)")
    parser.add_argument("--seed", type=int, help="of the draw (default: a new one)")
    parser.add_argument(
        "--out", type=Path, help="default: bench/results/DEVICE, or runs/bench for a partial run"
    )
    parser.add_argument(
        "--data", type=Path, help="an .npz of real images (default: crops of two sample photographs)"
    )
    parser.add_argument("--only", default="", metavar="PATTERN", help="run the cases whose names match")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no case after this long")
    parser.add_argument("--update", action="store_true", help="keep the other rows of the results in --out")
    args = parser.parse_args(argv)
    if args.data and not args.data.exists():
        sys.exit(f"error: --data {args.data} does not exist")

    start = time.monotonic()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    results: dict[str, Any] = {"environment": environment(device), "ceilings": ceilings(device)}
    flags = {"--quick": args.quick, "--data IMAGES": args.data, f"--only {args.only}": args.only}
    results["command"] = " ".join(["python -m bench", *(flag for flag, given in flags.items() if given)])
    results["images"] = (
        "/".join(args.data.parts[-2:]) if args.data else "crops of scikit-learn's two sample photographs"
    )
    results["seed"] = secrets.randbelow(10**6) if args.seed is None else args.seed
    results |= {"drawn": [], "ops": [], "scaling": [], "iterations": [], "loss_curves": {}, "failures": {}}
    slug = re.sub(r"\W+", "-", results["environment"]["device"].lower())
    folder = args.out or (
        Path("runs/bench")
        if args.quick or args.only or args.targets
        else Path(__file__).parent / "results" / slug
    )
    folder.mkdir(parents=True, exist_ok=True)
    if args.update:
        results = json.loads((folder / "results.json").read_text())
    args.seed = results["seed"]

    for name, section, work in _jobs(args, device, results["ceilings"]):
        results["failures"].pop(name, None)
        print(f"{time.monotonic() - start:4.0f} s  {name}", flush=True)
        try:
            if time.monotonic() - start > args.seconds:
                raise TimeoutError("out of time")
            results[section] = _merged(results[section], work(), section)
        except Exception as error:  # What has been measured is kept, and the rest still runs.
            results["failures"][name] = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            print("        failed:", results["failures"][name], flush=True)
        (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
        (folder / "report.md").write_text(report.markdown(results), encoding="utf-8")
    print(f"report: {folder / 'report.md'}")
    report.plot(results, folder)
    if any(not why.startswith("TimeoutError") for why in results["failures"].values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
