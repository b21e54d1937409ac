"""`python -m fastmmd score`, and the readers and features behind it."""

import json
import math
from unittest import mock

import numpy as np
import pytest
import torch

import fastmmd
from fastmmd.__main__ import main
from fastmmd.features import Extractor, ModelUnavailable

Image = pytest.importorskip("PIL.Image")
ROWS = np.array([[0, 1], [0, 1], [10, 1], [10, 1]])


@pytest.fixture
def score(capsys):
    def run(*arguments):
        main(["score", *map(str, arguments), "--json", "--device", "cpu"])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.npy", lambda path: np.save(path, ROWS.astype(">f8"))),
        ("a.npy", lambda path: np.save(path, np.asfortranarray(ROWS.astype(np.float16)))),
        ("a.npy", lambda path: np.save(path, ROWS.astype(np.uint8))),
        ("a.npy", lambda path: np.save(path, ROWS.astype(np.longdouble)[:, :, None, None])),
        ("a.npz", lambda path: np.savez_compressed(path, anything=ROWS)),
        ("a.pt", lambda path: torch.save(torch.tensor(ROWS).bfloat16().requires_grad_(), path)),
        ("a.PT", lambda path: torch.save({"features": torch.tensor(ROWS), "model": "dino"}, path)),
    ],
)
def test_arrays_as_people_save_them(name, save, score, tmp_path):
    save(tmp_path / name)
    assert score(tmp_path / name, "--sigma", 1) == pytest.approx(
        {"sigma": 1, "rke": math.log(2), "mode_count": 2}
    )


def test_two_sets_keys_and_a_derived_sigma(score, tmp_path, capsys):
    np.savez(path := tmp_path / "sets.npz", fake=ROWS, real=ROWS[1:] * 2)
    with pytest.raises(SystemExit, match=r"2 arrays \(fake, real\).*--key"):
        score(path, path)
    found = score(path, path, "--key", "fake", "real")
    assert found["sigma"] == 20
    assert found["mmd2"] == pytest.approx(fastmmd.mmd2(ROWS, ROWS[1:] * 2, sigmas=20).item())
    assert found["rrke"] == pytest.approx(fastmmd.rrke(ROWS, ROWS[1:] * 2, sigma=20).item())
    assert score(path, "--key", "fake", "--sigma", 1, 1e4)["mode_count"] == pytest.approx([2, 1])
    main(["score", str(path), "--key", "fake"])
    assert "sigma is the median" in capsys.readouterr().out


class Payload:
    def __reduce__(self):
        return pytest.fail, ("a user's file was unpickled",)


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("a.npy", lambda path: None, "does not exist"),
        ("a.csv", lambda path: path.write_text("1,2"), "not a .npy"),
        ("a.npy", lambda path: path.write_bytes(b""), "cannot read"),
        ("a.npz", lambda path: path.write_bytes(b"PK\x03\x04 cut short"), "cannot read"),
        ("a.pt", lambda path: path.write_text("hello, world"), "a.pt"),
        ("a.npy", lambda path: np.save(path, np.array([Payload()])), "cannot read"),
        ("a.pt", lambda path: torch.save(Payload(), path), "unsafe"),
        ("a.npy", lambda path: np.save(path, np.array(["x"])), "real numbers"),
        ("a.npy", lambda path: np.save(path, np.array([1, np.nan])), "NaN"),
        ("a.npy", lambda path: np.save(path, np.zeros((0, 3))), "at least one row"),
    ],
)
def test_bad_files_get_one_line(name, save, message, score, tmp_path):
    save(tmp_path / name)
    with pytest.raises(SystemExit, match=message) as stop:
        score(tmp_path / name, tmp_path / name)
    assert "\n" not in str(stop.value)


@pytest.fixture
def pictures(tmp_path):
    images = torch.randint(256, (6, 8, 8, 3), dtype=torch.uint8)
    (tmp_path / "pictures").mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image.numpy()).save(tmp_path / "pictures" / f"{index}.png")
    return images, tmp_path / "pictures"


def test_a_folder_equals_its_array(pictures, score, tmp_path):
    images, folder = pictures
    np.save(tmp_path / "same.npy", (images / 255).permute(0, 3, 1, 2).numpy())
    found = score(folder, tmp_path / "same.npy")
    assert (found["mmd2"], found["rrke"]) == pytest.approx((0, 0), abs=1e-6)
    assert found["sigma"] == pytest.approx(fastmmd.median_sigma(images / 127.5).item())


def test_network_features_are_cached(pictures, score, tiny_dinov2, stand_in_inception):
    images, folder = pictures
    first = score(folder, "--features", "dinov2", "--model", tiny_dinov2)
    with mock.patch("fastmmd.features.image_network", side_effect=AssertionError):
        assert score(folder, "--features", "dinov2", "--model", tiny_dinov2) == first
    assert score(folder, "--features", tiny_dinov2) == first
    assert Extractor("inception")(images).shape == (6, 2048)


def test_the_real_dinov2(pictures):
    pytest.importorskip("transformers")
    try:
        features = Extractor("dinov2")(pictures[0][:2])
    except ModelUnavailable:
        pytest.skip("facebook/dinov2-small is not in the local model cache")
    assert features.shape == (2, 384) and features.isfinite().all()


def test_a_score_that_fails_leaves_the_others(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("fastmmd._scoring.diversity.SPECTRUM_ENTRIES", 1)
    for name, rows in (("a", ROWS), ("b", ROWS + 1000)):
        np.save(tmp_path / f"{name}.npy", rows)
    with pytest.raises(SystemExit, match="RRKE is left out"):
        main(["score", str(tmp_path / "a.npy"), str(tmp_path / "b.npy"), "--sigma", "1", "--json"])
    scores = json.loads(capsys.readouterr().out)
    assert scores["mode_count"] == pytest.approx(2) and "mmd2" in scores and "rrke" not in scores
