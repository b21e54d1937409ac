"""Neighbours, the scores of generative models, their error bars, and the `rank` command."""

import csv
import io

import numpy as np
import pytest
import torch

import fastmmd
from fastmmd import reference
from fastmmd._cli import rank
from fastmmd._engine import tiles
from fastmmd.kernels import Gaussian


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("features", [1, 40])
def test_nearest_is_exact_for_offsets_near_copies_and_duplicates(features, own, backend, device, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE_BYTES", 4 * 256**2)
    b = torch.randn(500, features, device=device) + 1e3
    b[:20], b[20:40] = b[40:60], b[60:80] + 1e-3
    a = b if own else torch.cat([b[:50], b[50:90] + 2e-4, b[:30] + torch.randn_like(b[:30])])
    exact = (a.double()[:, None] - b.double()).norm(dim=2)
    exact = exact.fill_diagonal_(torch.inf) if own else exact
    distances, indices = fastmmd.nearest(a, None if own else b, k=3, backend=backend)
    torch.testing.assert_close(distances, exact.topk(3, largest=False).values.float(), rtol=1e-6, atol=0)
    torch.testing.assert_close(distances, exact.gather(1, indices).float(), rtol=1e-6, atol=0)


def test_precision_and_recall_are_those_of_prdc(backend, device, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE_BYTES", 4 * 256**2)
    real, generated = torch.randn(400, 12), 0.9 * torch.randn(330, 12) + 0.3
    expected = pytest.importorskip("prdc").compute_prdc(real.double().numpy(), generated.double().numpy(), 5)
    assert fastmmd.precision_recall(
        real.to(device), generated.to(device), backend=backend
    )._asdict() == pytest.approx(expected)


def test_the_frechet_distance_is_that_of_scipy():
    a, b = (
        torch.randn(rows, 9).double().numpy() @ np.random.default_rng(rows).normal(size=(9, 9))
        for rows in (200, 90)
    )
    first, second = np.cov(a.T), np.cov(b.T)
    spread = np.trace(first + second - 2 * pytest.importorskip("scipy.linalg").sqrtm(first @ second).real)
    assert fastmmd.frechet_distance(a, b).item() == pytest.approx(
        np.square(a.mean(0) - b.mean(0)).sum() + spread
    )


def test_the_frechet_distance_of_fewer_rows_than_features():
    a = torch.randn(5, 40, dtype=torch.float64)
    a -= a.mean(0)
    assert fastmmd.frechet_distance(a, 3 * a + 1).item() == pytest.approx(40 + 4 * a.var(0).sum().item())


@pytest.mark.parametrize(("shift", "offset"), [(0, 0), (0.5, 0), (0, 100)])
def test_an_error_bar_is_the_spread_of_the_estimates(shift, offset):
    values, errors = torch.tensor(
        [fastmmd.kid(torch.randn(300, 16) + shift + offset, torch.randn(260, 16) + offset) for _ in range(80)]
    ).T
    assert 0.8 < errors.square().mean().sqrt() / values.std() < 1.6
    assert shift or (values.abs() > 1.96 * errors).sum() <= 4


def test_the_error_of_a_difference_is_its_spread():
    """The reference's rows cause most of each estimate's error, and little of their difference's."""
    differences, errors = [], []
    for _ in range(80):
        real = torch.randn(300, 4)
        first, second = (rank.estimate_kid(0.9 * torch.randn(300, 4) + 0.4, real) for _ in range(2))
        differences.append((first.value - second.value).item())
        errors.append(rank.error_of_difference(first, second))
    assert 0.8 < np.sqrt(np.mean(np.square(errors))) / np.std(differences) < 1.2


def test_the_conditional_test_is_right_past_one_tile():
    x, x_gen, y = torch.randn(3, 1100, 2)
    x_gen, kernel = x_gen + 0.3 * y, Gaussian(1.0)
    across = reference.gram(x, x_gen, kernel=kernel)
    pairs = (
        reference.gram(x, kernel=kernel) + reference.gram(x_gen, kernel=kernel) - across - across.T
    ) * reference.gram(y, kernel=kernel)
    result = fastmmd.cmmd_test(x, y, x_gen, sigmas=1, y_sigmas=1, permutations=399, seed=0)
    assert result.statistic == pytest.approx(pairs.fill_diagonal_(0).sum().item() / (1100 * 1099), rel=1e-4)
    assert result.null_distribution.std().item() == pytest.approx(
        2**0.5 * pairs.norm().item() / (1100 * 1099), rel=0.2
    )


@pytest.mark.parametrize("scale", [1e9, 1e-12, 1e-25])
def test_cka_does_not_depend_on_scale(scale, backend, device):
    x, y = torch.randn(2, 300, 400, device=device)
    assert fastmmd.cka(x, scale * (x + y), backend=backend).item() == pytest.approx(
        fastmmd.cka(x.double(), (x + y).double()).item(), rel=1e-4
    )


def test_a_tracker_finds_the_best_kid_and_a_call_reads_only_its_batch(monkeypatch):
    from fastmmd.metrics import KID, MMD

    tracker = pytest.importorskip("torchmetrics").MetricTracker(KID(), maximize=False)
    real = torch.randn(50, 3)
    for shift in (2, 0.5, 1):
        tracker.increment()
        tracker.update(real + shift, real)
    assert tracker.best_metric(return_step=True) == (pytest.approx(fastmmd.kid(real + 0.5, real).value), 1)
    metric = MMD(sigmas=1)
    monkeypatch.setattr(torch.Tensor, "__deepcopy__", None)
    values = [metric(batch, batch + 1) for batch in real.split(10)]
    assert values[-1] == fastmmd.mmd2(
        real[40:], real[40:] + 1, sigmas=1
    ) and metric.compute() == fastmmd.mmd2(real, real + 1, sigmas=1)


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


@pytest.mark.parametrize("far", [1e6, 1e8])
def test_a_far_row_has_its_true_neighbours(far, backend, device):
    a, b = torch.randn(2, 300, 16, device=device)
    a[0] = far
    within, across = (
        torch.cdist(a.double(), z.double(), compute_mode="donot_use_mm_for_euclid_dist") for z in (a, b)
    )
    nearest = within.fill_diagonal_(torch.inf).topk(5, largest=False)
    assert torch.equal(fastmmd.nearest(a, k=5, backend=backend).indices, nearest.indices)
    assert torch.equal(
        fastmmd.nearest(a, b, k=5, backend=backend).indices, across.topk(5, largest=False).indices
    )
    precision = (across < nearest.values[:, -1:]).any(0).double().mean().item()
    assert fastmmd.precision_recall(a, b, backend=backend).precision == pytest.approx(precision)
