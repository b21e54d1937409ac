"""The benchmark's logic, on inputs too small to time."""

import json
import signal
import sys

import pytest
import torch

from bench import __main__ as command
from bench import draw, gpu_check, iteration, ops, report
from bench.case import Case
from bench.cases import Catalogue

CPU = torch.device("cpu")
CEILINGS = {"gflops": 100.0, "gigabytes_per_second": 10.0}


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(ops, "ROUNDS", 2)
    monkeypatch.setattr(ops, "SAMPLE_SECONDS", 0)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)


def small_cases(catalogue):
    return [
        catalogue.mmd2(40, 48, "images", target=1.5),
        catalogue.mmd2(40, 5),
        catalogue.cmmd("dense", True, shape=(16, 20)),
        catalogue.cmmd("diagonal", False, shape=(16, 20)),
        catalogue.weights(2, gradient=True),
        catalogue.precision_recall(20),
        catalogue.rke(50),
        catalogue.test(20, target=5),
        catalogue.cmmd("diagonal", True, "clustered", shape=(16, 20)),
        catalogue.mmd2(40, 12, kernel="energy"),
        *catalogue.statistics(20),
    ]


def test_every_contender_computes_the_same_thing():
    for case in small_cases(Catalogue(CPU)):
        record = ops.run_case(case, CPU, CEILINGS, 0.01)
        assert set(record["left_out"]) == set(case.packages)
        assert all(error < 1e-3 for result in record["results"].values() for error in result["errors"])


def test_the_rivals_of_drawn_problems_compute_the_same_thing(monkeypatch):
    monkeypatch.setattr(draw, "FEATURES", (2, 64))
    cases = draw.draw(0, 48, CPU, most_rows=40)
    assert [case.name for case in cases] != [case.name for case in draw.draw(1, 48, CPU, most_rows=40)]
    for case in cases:
        inputs = tuple(tensor.double() for tensor in case.inputs(0))
        for rival in case.textbook, *case.formulas.values():
            for ours, theirs in zip(case.call(case.ours, inputs), case.call(rival, inputs), strict=True):
                assert (ours - theirs).norm() <= 0.01 * ours.norm(), case.name


def test_a_rival_with_a_wrong_result_is_marked(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: lambda a, b: 2 * function(a, b))
    case = Catalogue(CPU).mmd2(20, 5, versus="torch.compile")
    record = ops.run_case(case, CPU, CEILINGS, 0.01)
    assert [name for name, result in record["results"].items() if result["wrong"]] == ["torch.compile"]
    assert "torch.compile (**wrong result**)" in report._ops([record])[0]


def test_a_report_survives_a_failed_case(monkeypatch, tmp_path):
    def cases(catalogue):
        broken = Case("broken", 1, 1, "random", lambda seed: 1 / 0, None, None, 0)
        return [broken, *small_cases(catalogue)[:8:7]]

    compare, scaling, curves = iteration.compare_loops, ops.scaling, iteration.loss_curves
    monkeypatch.setattr(command, "ceilings", lambda device: CEILINGS)
    monkeypatch.setattr(Catalogue, "full", cases)
    monkeypatch.setattr(ops, "scaling", lambda device, rows: scaling(device, 20, 20))
    monkeypatch.setattr(command, "draw", lambda *given: draw.draw(*given, most_rows=20))
    monkeypatch.setattr(iteration, "loss_curves", lambda preset, device, steps: curves("tiny", device, 1))
    monkeypatch.setattr(
        iteration,
        "compare_loops",
        lambda preset, device, rounds, switches: [
            record | {"preset": preset} for record in compare("tiny", device, 1, switches)
        ],
    )
    with pytest.raises(SystemExit):
        command.main(["--out", str(tmp_path), "--problems", "3"])
    results = json.loads((tmp_path / "results.json").read_text())
    assert [why.split(":")[0] for why in results["failures"].values()] == ["ZeroDivisionError"]
    assert [len(results[section]) for section in ("drawn", "ops", "scaling")] == [3, 2, 3]
    text = (tmp_path / "report.md").read_text(encoding="utf-8")
    for words in (
        torch.__version__.partition("+")[0],
        "RTX 2080 Ti",
        "reconstruction",
        "hyppo (not installed)",
    ):
        assert words in text
    assert (tmp_path / "drawn.png").exists() and (tmp_path / "iteration.png").exists()


@pytest.mark.parametrize(
    ("ratio", "target", "most_ms", "verdict"),
    [(2, 2, None, "met"), (1.9, 2, None, "missed"), (3, 2, 0.5, "missed"), (0.9, None, None, "slower")],
)
def test_losses_are_shown(ratio, target, most_ms, verdict):
    case = {"ratio": ratio, "target": target, "most_ms": most_ms, "results": {"fastmmd": {"ms": 1}}}
    assert verdict in report.verdict(case)


def test_the_plan_for_a_card_builds_and_its_graphed_case_runs(monkeypatch):
    cases = Catalogue(torch.device("cuda")).full()
    assert len({case.name for case in cases}) == len(cases)
    monkeypatch.setattr(ops, "capture", lambda work: work)
    monkeypatch.setattr(ops, "on_side_stream", lambda work: work())
    graphed = Catalogue(CPU).cmmd("dense", True, shape=(8, 8), graphed=True, versus="torch.compile")
    assert ops.run_case(graphed, CPU, CEILINGS, 0.01)["rival"] == "torch.compile"


def test_gpu_check_goes_on_after_a_failure_and_a_hang(monkeypatch, tmp_path):
    programs = {"fails": "1 / 0", "hangs": "", "works": "print('measured')"}
    programs["skips"] = "print('a PASSED [ 50%]'); print('b SKIPPED [100%]')"
    programs["hangs"] = "import time\ntry: time.sleep(99)\nexcept KeyboardInterrupt: print('saved')"
    stages = [
        gpu_check.Stage(name, 2 if name == "hangs" else 60, [sys.executable, "-c", code])
        for name, code in programs.items()
    ]
    monkeypatch.setattr(gpu_check, "stages", lambda *given: stages)
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as in a script's background job
    with pytest.raises(SystemExit) as stop:
        gpu_check.main(["--out", str(tmp_path)])
    signal.signal(signal.SIGINT, handler)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert stop.value.code and [summary[name] for name in programs] == [
        "failed",
        "ran out of time",
        "passed",
        "incomplete (1 passed, 1 skipped)",
    ]
    assert (tmp_path / "hangs.log").read_text() == "saved\n"
    assert (tmp_path / "works.log").read_text() == "measured\n"


def test_the_loops_of_every_preset_take_turns(monkeypatch):
    turns = []
    monkeypatch.setattr(iteration, "build", lambda name, *_: lambda step: name)
    monkeypatch.setattr(iteration, "_phase_times", lambda loop, *_: turns.append(loop(0)) or [1.0] * 4)
    records = iteration.compare_loops("paper", torch.device("cpu"), 2, False)
    assert len(records) == 3 and turns == 2 * [record["loop"] for record in records]
