"""`python -m fastmmd rank`."""

import csv
import io
import json

import numpy as np
import pytest
import torch

import fastmmd
from fastmmd.__main__ import main


def saved(folder, sets):
    for name, rows in sets.items():
        np.save(folder / f"{name}.npy", rows.numpy())
    return [folder / f"{name}.npy" for name in sets]


def test_rank_orders_by_kid_and_names_ties(command, tmp_path):
    sets = {
        "real": torch.randn(600, 16),
        "bad": torch.randn(500, 16) + 0.6,
        "small": torch.randn(60, 16),
        "large": torch.randn(500, 16),
    }
    paths = saved(tmp_path, sets)
    *best, worst = command("rank", *paths, "--json")
    assert (
        worst["name"].endswith("bad.npy")
        and worst["tied_with"] == []
        and best[0]["tied_with"] == [best[1]["name"]]
    )
    for score in ("mode_count", "frechet"):  # at equal numbers of rows
        assert best[0][score] == pytest.approx(best[1][score], rel=0.3)
    assert (worst["kid"], worst["kid_stderr"]) == pytest.approx(fastmmd.kid(sets["bad"], sets["real"]))
    row = fastmmd.scorecard(sets["real"], sets["bad"], rows=60).scores()
    assert worst == {"name": str(paths[1]), **row, "tied_with": [], "features": "as given"}
    said = command("rank", *paths)
    assert "cannot be told apart" in said and "(reference halves)" in said and "use 60 of each" in said


def test_rank_exposes_a_copier_and_keeps_names_as_text(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train, real, new = torch.rand(3, 400, 6, 6)
    saved(
        tmp_path,
        {"train": train, "real": real, "=new_$1|": new, "copier": train + 0.01 * torch.rand_like(train)},
    )
    arguments = "rank", "real.npy", "=new_$1|.npy", "copier.npy", "--train", "train.npy"
    entries = {entry["name"]: entry for entry in command(*arguments, "--json", "--plot", "copies.png")}
    assert (
        entries["copier.npy"]["copies"] == 1
        and entries["=new_$1|.npy"]["copies"] < 0.04
        and (tmp_path / "copies.png").exists()
    )
    expected = {
        **fastmmd.precision_recall(real, new)._asdict(),
        "frechet": fastmmd.frechet_distance(real, new).item(),
    }
    assert {score: entries["=new_$1|.npy"][score] for score in expected} == pytest.approx(expected)
    assert command(*arguments).count("copies the training set") == 1
    assert r"=new\_\$1\|.npy" in command(*arguments, "--format", "markdown")
    assert r"=new\_\$1\textbar{}.npy" in command(*arguments, "--format", "latex")
    assert "'=new_$1|.npy" in [
        row["name"] for row in csv.DictReader(io.StringIO(command(*arguments, "--format", "csv")))
    ]


def test_rank_takes_tables(command, tmp_path):
    pd, draw = pytest.importorskip("pandas"), np.random.default_rng(0)
    for name, shift in (("train", 0), ("real", 0), ("good", 0), ("bad", 2)):
        table = pd.DataFrame(
            {
                "x": draw.normal(shift, size=200),
                "y": draw.normal(size=200),
                "kind": draw.choice(list("abc"), 200),
            }
        )
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    real, *models = (tmp_path / f"{name}.csv" for name in ("real", "bad", "good", "train"))
    entries = command(
        "rank", real, *models, "--train", models[-1], "--json", "--plot", tmp_path / "copies.png"
    )
    assert entries[-1]["name"] == str(models[0]) and [
        entry["name"] for entry in entries if entry["copying"]
    ] == [str(models[-1])]


def test_a_score_that_fails_leaves_the_others(tmp_path, capsys):
    paths = saved(tmp_path, {"real": torch.randn(50, 3), "model": torch.randn(50, 3)})
    with pytest.raises(SystemExit, match=r"mode_count is left out: Energy.*; rrke is left out"):
        main(["rank", *map(str, paths), "--kernel", "energy", "--json"])
    (entry,) = json.loads(capsys.readouterr().out)
    assert entry["rrke"] is None and entry["frechet"] > 0


def people(seed, late=0):
    pd, draw = pytest.importorskip("pandas"), np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "name": [
                "".join(draw.choice(list("abcdefghij"), 5)) + " " + "".join(draw.choice(list("klmnop"), 7))
                for _ in range(300)
            ],
            "joined": np.datetime64("2020-01-01") + draw.integers(900, size=300) + 365 * late,
            "income": draw.lognormal(10, 1, 300).round(),
            "city": draw.choice(["Köln", "Oslo", "Rome"][: 3 - bool(late)], 300),
        }
    )


def test_a_tables_score_is_its_own(command, tmp_path):
    paths = [tmp_path / f"{name}.csv" for name in ("real", "good", "bad")]
    for seed, path in enumerate(paths):
        people(seed, late=50 * (seed == 2)).to_csv(path, index=False)
    real, good, bad = paths
    ranked = command("rank", real, good, bad, "--json")
    assert ranked == command("rank", real, bad, good, "--json")
    assert ranked == command("rank", real, good, "--json") + command("rank", real, bad, "--json")
    assert abs(ranked[0]["kid"]) < 0.02 and ranked[1]["kid"] > 1
    assert fastmmd.scorecard(people(0), people(2, late=50)).kid == pytest.approx(ranked[1]["kid"])


@pytest.mark.parametrize("fresh", ["name", "income"])
def test_a_copier_cannot_hide_behind_a_fresh_column(fresh):
    held_out, train, new = map(people, range(3))
    copier = fastmmd.scorecard(held_out, train.assign(**{fresh: new[fresh]}), train=train)
    assert (
        copier.copies > 0.95 and copier.copying and not fastmmd.scorecard(held_out, new, train=train).copying
    )


@pytest.mark.parametrize("style", ["text", "markdown", "latex", "csv"])
def test_no_name_is_obeyed(style, tmp_path, capsys):
    train, real = torch.rand(2, 100, 4)
    real, train, copier = saved(tmp_path, {"real": real, "train": train, "\x1b[2J\n\\bye": train})
    main(list(map(str, ["rank", real, copier, "--train", train, "--format", style])))
    said = "".join(capsys.readouterr())
    assert "\x1b" not in said and "\n\\bye" not in said and said.count("bye") == 2
    with pytest.raises(SystemExit, match=r"\\x1b\[2J\\n.* does not exist"):
        main(["rank", str(real), f"{copier}.npy"])


def test_any_image_encoder_gives_features(command, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[6], depths=[1], layer_type="basic")
    transformers.ResNetModel(config).save_pretrained(tmp_path / "model")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 16}).save_pretrained(tmp_path / "model")
    dark, other = torch.randint(100, (2, 30, 8, 8, 3), dtype=torch.uint8)
    paths = saved(tmp_path, {"real": dark, "bright": other + 150, "dark": other})
    assert [entry["name"] for entry in command("rank", *paths, "--model", tmp_path / "model", "--json")] == [
        str(paths[2]),
        str(paths[1]),
    ]
