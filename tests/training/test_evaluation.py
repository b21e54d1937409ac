import json

import numpy as np
import pytest
import torch

import fastmmd_train
from fastmmd_train._sampling import Sampler
from fastmmd_train._scores import frechet_distance, inception_scores, manifold_scores, nearest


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


@pytest.mark.parametrize("shape", [(50, 4), (5, 40)])
def test_frechet_distance_of_a_scaled_and_shifted_set(shape):
    a = torch.randn(shape, dtype=torch.float64)
    a -= a.mean(0)
    assert frechet_distance(a, 3 * a + 1) == pytest.approx(shape[1] + 4 * a.var(0).sum().item())


def test_dropping_a_mode_costs_recall_and_coverage_but_not_precision():
    real = torch.cat([torch.arange(50.0), 1000 + torch.arange(50.0)])[:, None]
    assert manifold_scores(real[:50] + 0.1, real) == {"precision": 1, "recall": 0.5, "coverage": 0.5}


def test_nearest_spans_its_blocks():
    candidates = torch.arange(5000.0)[:, None]
    assert nearest(torch.tensor([[2047.9], [4999.0]]), candidates, 2)[1].tolist() == [
        [2048, 2047],
        [4999, 4998],
    ]
