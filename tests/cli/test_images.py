"""The commands on images: which features they take and name, and features that were saved."""

import json

import numpy as np
import processes
import pytest
import torch

import fastmmd
from fastmmd._readers.saved_features import HEADER, load_features

Image = pytest.importorskip("PIL.Image")


@pytest.fixture(autouse=True)
def sets(tmp_path, monkeypatch, tiny_dinov2):
    """Folders and arrays named real, good and bad, in the working directory. `dinov2` is a tiny network."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(fastmmd._networks.DINOV2, "dinov2", tiny_dinov2)
    made = dict(zip(("real", "good", "bad"), torch.randint(60, 120, (3, 24, 8, 16, 3)).byte(), strict=True))
    made["bad"][:, :, :4] = made["bad"][:, :, -4:] = 0
    for name, images in made.items():
        np.save(name, images.numpy())
        (tmp_path / name).mkdir()
        for index, image in enumerate(images):
            Image.fromarray(image.numpy()).save(tmp_path / name / f"{index:02d}.png")
    return made


@pytest.mark.parametrize("suffix", ["", ".npy"])
def test_images_are_ranked_in_a_networks_features(suffix, command):
    paths = [name + suffix for name in ("real", "bad", "good")]
    entries = command("rank", *paths, "--json")
    assert entries == command("rank", *paths, "--features", "dinov2", "--json")
    assert entries[0]["name"] == paths[2] and entries[0]["features"].startswith("dinov2")
    assert "Features: dinov2" in command("rank", *paths)
    assert command("rank", *paths, "--features", "pixels", "--json")[0]["features"] == "pixels"


def test_without_the_network_rank_says_what_to_do(command, monkeypatch):
    monkeypatch.setitem(fastmmd._networks.DINOV2, "dinov2", "nobody/no-such-model")
    with pytest.raises(SystemExit, match=r"no-such-model.*--model, or pass --features pixels"):
        command("rank", "real", "good")


def test_the_sides_of_oblong_pictures_count(command, tmp_path):
    report = command("test", "real", "bad", "--features", "dinov2", "--json", "--plot", "typical.png")
    assert report["pvalue"] <= 0.01 and any(note.startswith("Features: dinov2") for note in report["notes"])
    assert (tmp_path / "typical.png").exists()


def test_a_hubs_folder_holds_images(command, tmp_path):
    pytest.importorskip("pandas").DataFrame({"file_name": ["00.png"]}).to_parquet("real/metadata.parquet")
    assert command("score", "real", "good", "--json")["features"] == "pixels"


def test_other_weights_give_the_inception_score(command, tiny_resnet):
    flags = "--features", "inception", "--model", tiny_resnet
    (entry,) = command("rank", "real", "good", *flags, "--json")
    assert entry["inception_score"] >= 1 and entry["features"].startswith("resnet")
    assert (
        "Inception Score" in command("rank", "real", "good", *flags, "--format", "markdown").splitlines()[0]
    )


@pytest.mark.parametrize("layout", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_a_mirror_hides_no_copy(layout, command, sets):
    np.save("mirrored", sets["good"].flip(2).permute(layout).numpy())
    flags = "--train", "good", "--features", "pixels", "--json", "--plot", "copies.png"
    assert command("rank", "real", "mirrored.npy", *flags)[0]["copies"] == 1
    real, train = (sets[name].permute(layout) for name in ("real", "good"))
    assert fastmmd.scorecard(real, np.load("mirrored.npy"), train=train).copies == 1


def test_a_score_is_the_models_own(command):
    flags = "--features", "pixels", "--rows", 10, "--json"
    found = [
        next(
            entry | {"tied_with": None}
            for entry in command("rank", "real", *models, *flags)
            if entry["name"] == "bad"
        )
        for models in (["bad"], ["good", "bad"], ["bad", "good"])
    ]
    assert found[0] == found[1] == found[2]
    with pytest.raises(SystemExit, match="--rows must be from 4 to 24"):
        command("rank", "real", "good", "--rows", 25)


@pytest.mark.parametrize("flags", [(), ("--features", "pixels", "--size", 6), ("--features", "inception")])
def test_saved_features_stand_for_their_set(flags, command, stand_in_inception):
    assert "24 ×" in command("features", "real", *flags, "--out", "real.npz")
    flags = flags or ("--features", "dinov2")
    for name in ("score", "test"):
        saved, made = (
            command(name, "good", "real.npz", "--json"),
            command(name, "good", "real", *flags, "--json"),
        )
        assert saved | {"typical": None} == made | {"typical": None}


def test_two_kinds_of_features_are_not_mixed(command, tiny_resnet):
    command("features", "real", "--out", "real.npz")
    command("features", "good", "--model", tiny_resnet, "--out", "good.npz")
    for arguments in (["good.npz"], ["good", "--features", "pixels"], ["good", "--size", 4]):
        with pytest.raises(SystemExit, match=r"make both alike|leave out --features"):
            command("rank", "real.npz", *arguments)


def test_no_other_file_is_replaced(command):
    np.savez("mine.npz", images=np.load("real.npy"))
    with pytest.raises(SystemExit, match="not a file of features"):
        command("features", "mine.npz", "--out", "mine.npz")
    assert list(np.load("mine.npz")) == ["images"]


def test_features_of_format_1_open_and_a_newer_format_is_refused(command):
    path = processes.ROOT / "tests" / "fixtures" / "features-1.npz"
    rows, logits, origin, places = load_features(path)
    assert rows.tolist() == [[-1.0] * 4, [1.0] * 4] and (logits, places) == (None, [0, 1])
    assert str(origin) == "pixels, of each picture's central square at 2 pixels"
    np.savez("newer.npz", **{HEADER: json.dumps({"format_version": 2})})
    with pytest.raises(SystemExit, match="format version 2"):
        command("score", "newer.npz")


def test_statistics_serve_as_a_reference(command):
    real, near, far = torch.randn(3, 200, 5).double().numpy()
    np.savez("statistics.npz", mu=real.mean(0), sigma=np.cov(real.T))
    np.save("near", near), np.save("far", far + 1)
    entries = command("rank", "statistics.npz", "far.npy", "near.npy", "--json")
    expected = [fastmmd.frechet_distance(real, rows).item() for rows in (near, far + 1)]
    assert [entry["frechet"] for entry in entries] == pytest.approx(expected)
    assert command("rank", "statistics.npz", "far.npy", "--format", "csv").startswith("name,rows,frechet,")
    with pytest.raises(SystemExit, match="only as the reference of rank"):
        command("test", "statistics.npz", "far.npy")
