import json

import numpy as np
import pytest
import torch

import fastmmd_train
from fastmmd import nearest
from fastmmd_train._sampling import Sampler
from fastmmd_train._scores import inception_scores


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
        assert (
            set(row["pixels"])
            == set(row["dinov2"])
            == {
                "mode_count",
                "rrke",
                "mmd2",
                "frechet",
                "precision",
                "recall",
                "coverage",
                "kid",
                "kid_stderr",
            }
        )
    assert report["rows"][-1]["pixels"]["frechet"] < report["rows"][0]["pixels"]["frechet"] / 5
    text = (run / "evaluation.md").read_text(encoding="utf-8")
    assert text.index("## dinov2") < text.index("## pixels") and text.count("| grey blur |") == 2
    assert f"| {1.96 * report['rows'][0]['pixels']['kid_stderr']:.4g} |" in text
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


def test_inception_scores_come_from_torch_fidelity(quick, stand_in_inception, monkeypatch):
    # The distance's 2,048 × 2,048 eigenvalue problem is slow, and the stand-in fills 12 features.
    from torch_fidelity import metric_fid

    statistics = metric_fid.fid_features_to_statistics
    monkeypatch.setattr(metric_fid, "fid_features_to_statistics", lambda rows: statistics(rows[:, :12]))
    report = fastmmd_train.evaluate(quick(loss="mmd"), count=20, features=["inception"])
    generated, real = (row["inception"] for row in report["rows"])
    assert real["fid"] < generated["fid"] and generated["inception_score"] >= 1

    features = torch.randn(400, 2048)
    confident = torch.cat([features, 100 * torch.eye(1008)[torch.arange(400) % 2]], 1)
    scores = inception_scores(confident, confident + 1)
    assert scores["inception_score"] == pytest.approx(2, rel=0.05) and scores["fid"] == pytest.approx(
        12, rel=1e-4
    )


def test_missing_weights_are_said_plainly(quick, monkeypatch):
    def offline(*args, **options):
        raise OSError("no route to host")

    monkeypatch.setattr(pytest.importorskip("torch_fidelity.utils"), "create_feature_extractor", offline)
    run = quick()
    report = fastmmd_train.evaluate(run, count=10, features="inception")
    assert "inception" not in report["rows"][0]
    assert "Inception Score and FID were skipped" in (run / "evaluation.md").read_text(encoding="utf-8")
