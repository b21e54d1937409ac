"""The reproductions, from end to end on scikit-learn's digits."""

import numpy as np
import pytest
from sklearn.datasets import load_digits

from bench.studies import conditional, coverage, drift, intervals, paper, poster, power, ranking, whole_sets


@pytest.fixture
def study(tmp_path):
    digits, data = load_digits(), tmp_path / "digits.npz"
    np.savez(data, images=(digits.images * 15).astype(np.uint8), labels=digits.target)

    def run(module, *arguments):
        sets = ["--mnist", data] * (module not in (ranking, whole_sets)) + ["--cifar10", data] * (
            module is not poster
        )
        module.main([str(argument) for argument in (*sets, "--out", tmp_path / "out", *arguments)])
        lines = (tmp_path / "out" / "report.md").read_text(encoding="utf-8").splitlines()
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|")]

    return run


def test_poster(study):
    rows = study(poster, "--count", 100)
    for _, found, expected in rows[2:8]:
        assert float(found) == pytest.approx(float(expected), rel=0.1)
    every, one = (np.array(row, float) for row in (rows[10], rows[19]))
    assert (every[0], one[0]) == (10, 1) and every[1] > 2 * one[1] and every[2] < one[2]


def test_power(study):
    rows = study(power, "--rows", 30, "--trials", 2)
    assert len(rows) == 10 and rows[2][1] == "0"


@pytest.mark.parametrize(
    ("module", "arguments", "rows"),
    [
        (conditional, "--steps 2 --seeds 1", 2),
        (coverage, "--rows 40 --trials 2", 7),
        (drift, "--trials 1", 30),
        (intervals, "--epochs 1", 1),
    ],
)
def test_studies_without_data(module, arguments, rows, tmp_path):
    module.main([*arguments.split(), "--out", str(tmp_path)])
    assert (tmp_path / "report.md").read_text(encoding="utf-8").count("\n| ") == rows + 2


def test_whole_sets(study):
    for _, iterated, *_, exact in study(whole_sets, "--rows", 200, "--shares", 0.5)[2:4]:
        assert float(iterated) == pytest.approx(float(exact), abs=0.02)


def test_ranking(study, tiny_resnet, monkeypatch):
    monkeypatch.setattr("fastmmd_train._training.plot_losses", lambda *arguments: None)
    monkeypatch.setattr(ranking, "STAGES", (2, 1))
    budget = (
        "--preset",
        "tiny",
        "--steps",
        2,
        "--vae-steps",
        2,
        "--widths",
        8,
        8,
        "--limit",
        64,
        "--count",
        12,
    )
    rows = study(ranking, *budget, "--encoder", tiny_resnet, "--features", "pixels")
    assert {"GMMN", "GMMN-DP h=0.08", "GMMN-DP early h=0", "sharp", "real/train"} < {row[0] for row in rows}


def test_paper(study, tiny_resnet, monkeypatch):
    monkeypatch.setattr(paper, "IMAGES", 128)
    monkeypatch.setattr("fastmmd_train._training.plot_losses", lambda *arguments: None)
    budget = ("--preset", "tiny", "--steps", 4, "--vae-steps", 2, "--count", 10)
    names = [row[0] for row in study(paper, *budget, "--encoder", tiny_resnet, "--features")]
    assert [names.count(name) for name in ("GMMN", "GMMN-DP", "features recipe", "VAE decoder")] == [
        2,
        6,
        1,
        2,
    ]
