import json

import numpy as np
import pytest
import torch

import fastmmd_train
from fastmmd import nearest, scorecard
from fastmmd.features import Extractor
from fastmmd_train._datasets import load_dataset
from fastmmd_train._sampling import Sampler


def test_the_report_has_every_row_and_space(quick, tiny_dinov2):
    run = quick()
    report = fastmmd_train.evaluate(run, count=20, features=["dinov2"], model=tiny_dinov2)
    assert report == json.loads((run / "evaluation.json").read_text())
    names = [(row["source"], row["bandwidth"]) for row in report["rows"]]
    assert names == [
        *(("generator", h) for h in (0, 0.08, 0.15, 0.3)),
        ("VAE decoder", 0.3),
        ("training images", None),
    ]
    for row in report["rows"]:
        assert set(row["pixels"]) - set(row["dinov2"]) == {"copies", "copying", "distance_ratio"}
    data, samples = load_dataset(Sampler.open(run, "cpu").config), fastmmd_train.sample(run, 20, bandwidth=0)
    real, samples, train = map(Extractor("pixels"), (data.held_out, samples, data.images))
    assert report["rows"][0]["pixels"] == pytest.approx(
        scorecard(real.view(-1, 8, 8, 3), samples, train=train).scores()
    )
    assert report["rows"][-1]["pixels"]["frechet"] < report["rows"][0]["pixels"]["frechet"] / 5
    text = (run / "evaluation.md").read_text(encoding="utf-8")
    assert text.index("## dinov2") < text.index("## pixels") and text.count("| grey blur |") == 2
    assert f"± {1.96 * report['rows'][0]['pixels']['kid_stderr']:.2g} |" in text
    assert all((run / name).exists() for name in ("evaluation.md", "neighbours.png", "bandwidths.png"))


def test_a_model_that_copies_is_exposed(quick, archive, monkeypatch):
    run, images = quick(hold_out=0), torch.from_numpy(np.load(archive)["images"])
    monkeypatch.setattr(
        Sampler, "render", lambda self, network, codes, *noise: images[nearest(codes, self.codes)[1][:, 0]]
    )
    with pytest.raises(ValueError, match="--held-out"):
        fastmmd_train.evaluate(run, features=[])
    np.save(run / "unseen.npy", images.flip(1).numpy())
    report = fastmmd_train.evaluate(run, features=[], bandwidths=[0], held_out=run / "unseen.npy")
    assert report["rows"][0]["novelty"] == {"distance_ratio": 0, "own_image_share": 1}


def test_the_inception_network_adds_its_score_and_fid(quick, stand_in_inception):
    run = quick(loss="mmd")
    generated, real = (
        row["inception"] for row in fastmmd_train.evaluate(run, count=80, features=["inception"])["rows"]
    )
    assert real["fid"] == real["frechet"] < generated["fid"]
    assert 1 <= generated["inception_score"] < real["inception_score"]
    assert f"| {real['inception_score']:.2f} |" in (run / "evaluation.md").read_text(encoding="utf-8")


def test_missing_weights_are_said_plainly(quick, monkeypatch):
    def offline(*args, **options):
        raise OSError("no route to host")

    monkeypatch.setattr(pytest.importorskip("torch_fidelity.utils"), "create_feature_extractor", offline)
    run = quick()
    report = fastmmd_train.evaluate(run, count=10, features="inception")
    assert "inception" not in report["rows"][0]
    assert "Inception Score and FID were skipped" in (run / "evaluation.md").read_text(encoding="utf-8")
