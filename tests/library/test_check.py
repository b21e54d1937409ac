"""`python -m fastmmd check`, and the tuning that it saves."""

import pytest
import torch

from fastmmd.__main__ import main
from fastmmd._cli import check, trials, tune
from fastmmd.backends import dispatch, saved_tuning, torch_routes
from fastmmd.backends.plan import ROUTES, Device, Tuning, Work, plan

CPU = torch.device("cpu")


def test_every_route_of_this_device_passes(capsys, device):
    main(["check", "--no-timing", "--device", device])
    rows = [line.split(" | ")[:2] for line in capsys.readouterr().out.splitlines() if line.startswith("| ")][
        1:
    ]
    assert rows == [[f"| {name}", "ok"] for name in check.device_routes(torch.empty(0, device=device).device)]
    assert len(rows) >= len(ROUTES) - 6


def test_a_wrong_route_fails_with_the_setting_that_avoids_it(monkeypatch, capsys):
    monkeypatch.setattr(check, "device_routes", lambda place: ["torch-paired", "torch-solve"])
    monkeypatch.setattr(dispatch, "route", dispatch.route.__wrapped__)
    paired = torch_routes.paired
    monkeypatch.setattr(
        torch_routes, "paired", lambda *given: tuple(x if x is None else 1.001 * x for x in paired(*given))
    )
    with pytest.raises(SystemExit) as stop:
        main(["check", "--no-timing", "--device", "cpu"])
    said = capsys.readouterr().out
    assert stop.value.code == 1 and "| torch-paired | WRONG" in said and "FASTMMD_AVOID=torch-paired " in said


def test_the_winners_are_saved_and_planned_with(monkeypatch, capsys):
    monkeypatch.setattr(tune, "knobs", lambda card: [tune.Knob("few_rows", [10, 999], [(20, 700)])])
    monkeypatch.setattr(
        trials, "milliseconds", lambda work, place: 1 / dispatch.describe(place).tuned.few_rows
    )
    try:
        tune.tune(CPU, 60)
        facts = dispatch.describe(CPU)
    finally:
        dispatch.describe.cache_clear()
    assert facts.tuned.few_rows == 999
    assert plan(Work("pair_sum", 1, 400, 400, 700), facts._replace(loops=True)) == "cpu-few-rows"
    assert plan(Work("pair_sum", 1, 400, 400, 700), Device("cpu", loops=True)) == "cpu-tiled"


def test_tuned_tiles_reach_their_kernel():
    stand_in = pytest.importorskip("bench.stand_in")
    from fastmmd.backends.triton.launch import Launcher

    for name, candidates in tune.CARD_TILES.items():
        tuned = tune.Knob(name, candidates, []).set(Tuning(512, 8, 4096), candidates[0])
        with stand_in.recorded_launches(build=False) as launches:
            Launcher(Device("cuda", 86, tuned=tuned))(None, name, 1)
        assert (
            tuple(launches[0].options[key] for key in ("ROWS", "COLUMNS", "FEATURES", "num_warps"))
            == candidates[0]
        )


@pytest.mark.parametrize("damage", [None, "stale", "cut", "changed", "other"])
def test_a_stale_or_damaged_file_means_the_defaults(damage, monkeypatch):
    assert saved_tuning.load(CPU) is None
    path = saved_tuning.save(CPU, tuned := Tuning(64, 2, 512, True, (("step", (8, 8, 8, 1)),)))
    text = path.read_text()
    path.write_text(
        {"cut": text[:50], "changed": text.replace(": 512", ": 0"), "other": "[]"}.get(damage, text)
    )
    if damage == "stale":
        monkeypatch.setattr("fastmmd.__version__", "99")
    assert saved_tuning.load(CPU) == (None if damage else tuned)
