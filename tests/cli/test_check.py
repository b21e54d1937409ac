"""`python -m fastmmd check`, and the tuning that it saves."""

import json

import pytest
import torch

from fastmmd.__main__ import main
from fastmmd._cli import check, trials
from fastmmd._engine import derivatives
from fastmmd._machine import tuning_file

CPU = torch.device("cpu")


def test_every_route_of_this_device_passes(capsys, device):
    main(["check", "--no-timing", "--device", device])
    rows = [line.split(" | ")[:2] for line in capsys.readouterr().out.splitlines() if line.startswith("| ")][
        1:
    ]
    assert rows == [[f"| {name}", "ok"] for name in check.device_routes(torch.empty(0, device=device).device)]
    assert len(rows) >= 4


def test_a_fault_on_the_path_of_every_call_shows(monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    compute = derivatives.PAIR_SUM.compute
    monkeypatch.setattr(
        derivatives.PAIR_SUM, "compute", lambda *given: (1.001 * (r := compute(*given))[0], *r[1:])
    )
    with pytest.raises(SystemExit) as stop:
        main(["check", "--no-timing", "--tune", "--device", "cpu"])
    said = capsys.readouterr().out
    assert (
        stop.value.code == 1
        and said.count("| WRONG") == len(check.device_routes(CPU))
        and "Nothing was tuned" in said
    )
    assert ("FASTMMD_AVOID=cpu " in said) == ("cpu" in check.device_routes(CPU))


@pytest.fixture
def launch(monkeypatch):
    """The launcher, with the tile table that it has outside the interpreter."""
    module = pytest.importorskip("fastmmd._engine.triton.tile_shapes")
    monkeypatch.setattr(module, "INTERPRETED", False)
    module.tile_table.cache_clear()
    yield module
    module.tile_table.cache_clear()


def test_the_winners_are_saved_and_used(launch, monkeypatch):
    from fastmmd._cli import tune

    monkeypatch.setattr(trials, "loss", lambda *given: trials.Trial("", *[lambda: (torch.ones(()),)] * 3))
    monkeypatch.setattr(
        tune, "milliseconds", lambda work, device: 1 / launch.tile_table(device)["sweep 64"].columns
    )
    tune.tune(CPU, 60)
    launch.tile_table.cache_clear()
    assert launch.tile_table(CPU) == launch.TILES | {"sweep 64": launch.Tiles(64, 32, 64, 4, 1)}


@pytest.mark.parametrize(
    "text", ["{", "[]", json.dumps({"sweep 64": [64, 0, 64, 4]}), json.dumps({"other": [16] * 4})]
)
def test_a_damaged_tuning_means_the_defaults(text, launch):
    tuning_file(CPU).parent.mkdir()
    tuning_file(CPU).write_text(text)
    assert launch.tile_table(CPU) == launch.TILES
