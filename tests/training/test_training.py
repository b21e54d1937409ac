import itertools
import json
import re
import shutil
import signal
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from processes import ROOT

import fastmmd
import fastmmd_train
from fastmmd_train import Config
from fastmmd_train import _run_folder as files
from fastmmd_train.__main__ import main
from fastmmd_train._config import resolve
from fastmmd_train._datasets import load_dataset
from fastmmd_train._models import Generator
from fastmmd_train._ranks import Ranks
from fastmmd_train._recipes.paper import PaperLoss
from fastmmd_train._run_folder import load_checkpoint, read_metrics
from fastmmd_train._state import Partition


def command(*arguments):
    main([str(argument) for argument in arguments])


def test_digits_from_the_command_line(tmp_path, capsys):
    run = tmp_path / "run"
    command("digits", "--preset", "tiny", "--steps", 150, "--vae-steps", 150, "--out", run, "--device", "cpu")
    said = capsys.readouterr().out
    assert all(
        words in said
        for words in ("device cpu", "backend torch", "preset tiny", "off the diagonal", "ms per iteration")
    )
    assert {path.name for path in run.iterdir()} == {
        "config.json",
        "metrics.jsonl",
        "samples.png",
        "loss.png",
        "checkpoint.pt",
        "previews",
    }
    records = read_metrics(run)
    assert [record["step"] for record in records] == list(range(1, 151))
    assert np.mean([r["loss"] for r in records[-10:]]) < 0.8 * np.mean([r["loss"] for r in records[:10]])

    moved = shutil.move(run, tmp_path / "moved é")
    for out in ("a.npz", "b.npz", "grid.png", "folder"):
        command("sample", moved, "--count", 5, "--seed", 3, "--out", tmp_path / out, "--device", "cpu")
    images = np.load(tmp_path / "a.npz")["images"]
    assert (images.shape, images.dtype) == ((5, 8, 8, 1), np.uint8)
    assert (images == np.load(tmp_path / "b.npz")["images"]).all()
    assert (np.asarray(Image.open(tmp_path / "folder" / "000004.png")) == images[4, ..., 0]).all()
    assert (images != fastmmd_train.sample(moved, 5, seed=4).numpy()).any()
    command("interpolate", moved)
    rows = fastmmd_train.interpolate(moved, frames=4, dimension=1)
    assert (moved / "interpolation.png").exists() and rows.shape == (8, 4, 8, 8, 1)
    assert (rows[:, 0] != rows[:, -1]).flatten(1).any(1).all()


@pytest.mark.parametrize(
    "settings",
    [{"partition": name} for name in ("dae", "kmeans", "labels", "random")]
    + [{"loss": "mmd"}, {"kernel": "energy", "y_kernel": "matern:2.5"}],
    ids=str,
)
def test_every_method_lowers_its_loss(settings, quick):
    losses = [
        record["loss"] for record in read_metrics(quick(steps=60, learning_rate=5e-3, clusters=2, **settings))
    ]
    assert np.mean(losses[-12:]) < 0.8 * np.mean(losses[:12])


def test_the_posteriors_means_lack_its_noise(quick):
    codes = fastmmd_train.load_generator(quick(partition="vae-means")).codes
    assert 0 < codes.std(0).min() < 0.2  # A draw of an unused dimension has a deviation of 1.


def test_a_chosen_class_is_sampled(quick):
    run = quick(partition="labels", steps=120, learning_rate=5e-3, batch_size=64)
    dark, bright = (fastmmd_train.sample(run, 16, label=label).float().mean() for label in (2, "7"))
    assert dark < 80 and bright > 170
    with pytest.raises(ValueError, match="it has 2, 7"):
        fastmmd_train.sample(run, label=0)


def test_the_features_recipe_resumes_exactly_and_samples_without_its_encoder(quick, tiny_resnet):
    settings = {"recipe": "features", "encoder": tiny_resnet}
    whole = quick("whole", steps=4, **settings)
    quick("parts", steps=2, **settings)
    parts = quick("parts", resume=True, steps=4)
    shutil.rmtree(tiny_resnet)
    assert torch.equal(fastmmd_train.sample(whole), fastmmd_train.sample(parts))
    assert load_checkpoint(whole).learned.average is not None
    assert read_metrics(whole)[0]["loss"] > read_metrics(quick("pixels"))[0]["loss"]


def test_the_default_bandwidths_see_large_images():
    images = torch.randint(2, (8, 3, 192, 192), dtype=torch.uint8) * 255  # 470 apart
    partition = Partition(torch.randn(8, 2), None, torch.arange(8)[None])
    cpu = torch.device("cpu")

    def loss(**given):
        config = resolve({"dataset": "digits", "loss": "mmd", **given}, cpu)
        return PaperLoss(config, images, partition, Ranks(cpu))(torch.zeros(8, 3, 192, 192))

    assert loss() == loss(sigmas=tuple(16 * sigma for sigma in fastmmd.PAPER_SIGMAS))
    assert loss() != loss(sigmas=fastmmd.PAPER_SIGMAS)


def test_classes_of_large_images_are_told_what_they_need(quick, capsys):
    quick(partition="labels", size=32, steps=1)
    assert "use --recipe sharp" in capsys.readouterr().out


def test_the_paper_preset_has_the_stated_size():
    config = resolve({"dataset": "cifar10", "preset": "paper"}, torch.device("cpu"))
    with torch.device("meta"):
        generator = Generator(config.code_dim + config.noise_dim, config.widths, (32, 32, 3))
    assert round(sum(p.numel() for p in generator.parameters()) / 1e6) == 172


@pytest.mark.parametrize("shape", [(28, 28, 1), (64, 64, 3), (5, 70, 3), (1, 1, 1)])
def test_the_generator_fits_any_shape(shape):
    assert Generator(4, (32, 16), shape)(torch.rand(2, 4)).shape == (2, shape[2], *shape[:2])


def test_a_messy_folder_smaller_than_a_batch(quick, tmp_path):
    for name, mode, size in (
        ("cats/a.JPG", "CMYK", (30, 20)),
        ("cats/deep/b.png", "RGBA", (9, 40)),
        ("dogs/c.bmp", "P", (16, 16)),
    ):
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, "red").convert(mode).save(path)
    (tmp_path / "photos" / "._a.jpg").write_text("clutter")
    run = quick(data=tmp_path / "photos", size=12, partition="labels")
    assert load_checkpoint(run).data["classes"] == ("cats", "dogs")
    assert fastmmd_train.sample(run, 2, label="dogs").shape == (2, 12, 12, 3)
    assert fastmmd_train.sample(quick("one", data=tmp_path / "photos" / "dogs"), 1).shape == (1, 16, 16, 3)


@pytest.mark.parametrize(
    ("folder", "given"), [("celeba/img_align_celeba", "."), ("img_align_celeba", "img_align_celeba")]
)
def test_celeba_is_cropped_to_its_centre(folder, given, tmp_path):
    face = np.zeros((218, 178, 3), np.uint8)
    face[10:-10, :, 0] = 255
    (tmp_path / folder).mkdir(parents=True)
    Image.fromarray(face).save(tmp_path / folder / "000001.jpg", quality=100)
    images = load_dataset(Config(dataset="celeba", data=tmp_path / given)).images
    assert images.shape == (1, 64, 64, 3) and images[..., 0].min() > 240


def test_held_out_images_are_apart_from_the_training_ones(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(100, dtype=np.uint8)[:, None, None] + np.zeros((8, 8), np.uint8))
    dataset = load_dataset(Config(dataset="images", data=tmp_path / "x.npy"))
    train, held_out = dataset.images[:, 0, 0, 0].tolist(), dataset.held_out[:, 0, 0, 0].tolist()
    assert sorted(train + held_out) == list(range(100)) and held_out == list(range(0, 90, 9))
    assert np.load(tmp_path / "x.npy")[:, 0, 0].tolist() == list(range(100))


def test_a_torchvision_root(tmp_path):
    (raw := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for split, count in (("train", 5), ("t10k", 2)):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(
            np.array([2051, count, 28, 28], ">i4").tobytes() + bytes(count * 784)
        )
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(
            np.array([2049, count], ">i4").tobytes() + bytes(count)
        )
    for given in (tmp_path, raw.parent, raw):
        dataset = load_dataset(Config(dataset="mnist", data=given))
        assert (dataset.images.shape, len(dataset.held_out)) == ((5, 28, 28, 1), 2)


@pytest.mark.parametrize(
    ("dataset", "name"), [("mnist", "MNIST"), ("cifar10", "CIFAR10"), ("celeba", "CelebA")]
)
def test_a_failed_download_says_how_to_supply_the_files(dataset, name, monkeypatch, tmp_path):
    def offline(*args, **options):
        raise OSError("no route to host")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(f"torchvision.datasets.{name}", offline)
    with pytest.raises(SystemExit, match=r"no route to host.*--data"):
        command(dataset)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("images", "needs --data"),
        ("images --data nowhere", "does not exist"),
        ("images --data .", "holds no images"),
        ("digits --steps 0", "--steps must be positive"),
        ("digits --sigmas 1 nan", "--sigmas must be positive and finite"),
        ("digits --betas 0.9", "--betas"),
        ("digits --size 9999", "at most 256"),
        ("digits --device cuda:99", "not available"),
        ("digits --resume", "no run to resume"),
        ("sample .", "not a run folder"),
        ("sample . --count 10000000", "a grid holds up to 10,000"),
        ("digits --widths 100000 100000", "out of memory"),
    ],
)
def test_mistakes_get_one_line(arguments, message, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=re.escape(message)) as stop:
        command(*arguments.split())
    assert "\n" not in str(stop.value)


def test_a_missing_extra_gets_a_hint(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(SystemExit, match=r"\[train\]"):
        command("digits", "--out", tmp_path)


def test_a_run_is_never_overwritten_unasked(quick):
    run = quick()
    before = (run / "checkpoint.pt").read_bytes()
    with pytest.raises(FileExistsError, match="--overwrite"):
        quick(seed=1)
    assert (run / "checkpoint.pt").read_bytes() == before
    (run / "notes.txt").write_text("mine")
    quick(seed=1, overwrite=True)
    assert json.loads((run / "config.json").read_text())["seed"] == 1 and (run / "notes.txt").exists()


@pytest.mark.parametrize("out", ["photos/runs/a", "photos"])
def test_a_runs_pictures_never_join_its_data_and_an_icon_sets_no_size(out, quick, tmp_path):
    (tmp_path / "photos").mkdir()
    for index, side in enumerate((2, 12, 12, 12)):
        Image.new("L", (side, side), 60 * index).save(tmp_path / "photos" / f"{index}.png")
    quick(out, data=tmp_path / "photos")
    assert load_checkpoint(quick(out, data=tmp_path / "photos", resume=True, steps=7)).data["shape"] == (
        4,
        12,
        12,
        1,
    )


@pytest.mark.parametrize("names", [("images", "labels"), ("x_train", "y_train")])
def test_archives_with_other_names_and_text_labels(names, archive, tmp_path):
    np.savez(
        tmp_path / "a.npz", **dict(zip(names, (np.load(archive)["images"], ["cat", "dog"] * 50), strict=True))
    )
    dataset = load_dataset(Config(dataset="images", data=tmp_path / "a.npz", partition="labels"))
    assert dataset.classes == ("cat", "dog") and torch.equal(
        dataset.labels == 1, dataset.images[:, 0, 0, 0] > 128
    )


def test_minutes_end_a_run_and_can_grow(quick, monkeypatch):
    ticks = itertools.count(time.monotonic(), 0.01)  # The run's clock moves when it is read.
    clock = SimpleNamespace(monotonic=lambda: next(ticks), perf_counter=lambda: next(ticks))
    for module in ("fastmmd_train", "fastmmd_train._loop", "fastmmd_train._partition"):
        monkeypatch.setattr(f"{module}.time", clock)
    first = load_checkpoint(quick(minutes=0.05, steps=None, vae_steps=10**9, log_every=2))
    assert first.step > 1 and first.seconds <= 3
    assert load_checkpoint(quick(resume=True, minutes=0.07, steps=None, vae_steps=None)).step > first.step


def test_previews_are_bounded(quick, monkeypatch):
    monkeypatch.setattr("fastmmd_train._loop.MOST_PREVIEWS", 3)
    names = sorted(path.name for path in (quick(steps=100, log_every=5) / "previews").iterdir())
    assert len(names) <= 3 and (names[0], names[-1]) == ("step-000000010.png", "step-000000100.png")


@pytest.mark.parametrize("old", [False, True])
def test_the_generator_is_a_plain_module(old, quick):
    generator = fastmmd_train.load_generator(
        ROOT / "tests/fixtures/format-1" if old else quick(seed=np.int64(1))
    )
    images = generator(torch.cat([generator.codes[:3], torch.rand(3, generator.noise_dim)], 1))
    assert not generator.training and images.shape == (3, 1 if old else 3, 8, 8) and images.abs().max() <= 1


def test_the_sharp_recipe_draws_the_class_asked_for_and_resumes_exactly(quick, tiny_resnet, monkeypatch):
    settings = {
        "recipe": "sharp",
        "encoder": tiny_resnet,
        "noise_dim": 12,
        "steps": 4,
        "log_every": 2,
        "checkpoint_every": 2,
    }
    whole, append = quick("whole", **settings), files.append_metrics
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            files, "append_metrics", lambda *given: append(*given) or signal.raise_signal(signal.SIGINT)
        )
        quick("parts", **settings)
    assert load_checkpoint(whole.with_name("parts")).step == 2
    assert torch.equal(
        fastmmd_train.sample(whole), fastmmd_train.sample(quick("parts", resume=True, steps=4))
    )
    dark, bright = (fastmmd_train.sample(whole, 16, label=label).float().mean() for label in (2, 7))
    assert dark < 80 and bright > 170
    (row, _) = fastmmd_train.evaluate(whole, count=10, features=[])["rows"]
    assert row["novelty"]["own_image_share"] is None and row["novelty"]["distance_ratio"] > 0.5


@pytest.mark.parametrize(
    "switches", [{}, {"amp": "bfloat16", "channels_last": False, "fused_adam": False}], ids=str
)
def test_the_sharp_recipe_clusters_odd_images_without_labels(switches, quick, tiny_resnet, tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).integers(256, size=(7, 13, 37), dtype=np.uint8))
    run = quick(
        data=tmp_path / "x.npy", recipe="sharp", encoder=tiny_resnet, steps=2, batch_size=3, **switches
    )
    assert fastmmd_train.sample(run, 2, label=0).shape == (2, 13, 37, 1)
    assert fastmmd_train.interpolate(run, frames=2).shape == (8, 2, 13, 37, 1)


def test_an_array_is_scaled_as_its_files_are(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(3, 20, 30, 3), dtype=np.uint8)
    np.save(tmp_path / "images.npy", images)
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    array, files = (
        load_dataset(Config("images", data, size=8)) for data in (tmp_path / "images.npy", tmp_path)
    )
    assert torch.equal(array.images, files.images)
