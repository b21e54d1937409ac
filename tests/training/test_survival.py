"""Runs that are stopped, killed, starved of disk or fed NaN."""

import errno
import shutil
import signal
import time
import weakref
from contextlib import nullcontext
from unittest import mock

import numpy as np
import processes
import pytest
import torch

import fastmmd_train
from fastmmd_train import _datasets
from fastmmd_train._recipes.paper import PaperLoss
from fastmmd_train._run_folder import FORMAT_VERSION, clear_results, load_checkpoint, read_metrics

FORMAT_1 = processes.ROOT / "tests" / "fixtures" / "format-1"


def assert_same_run(first, second):
    states = [load_checkpoint(run).flat() for run in (first, second)]
    for key in ("generator", "optimizer", "codes", "step"):
        torch.testing.assert_close(states[0][key], states[1][key], rtol=0, atol=0)
    assert [(r["step"], r["loss"]) for r in read_metrics(first)] == [
        (r["step"], r["loss"]) for r in read_metrics(second)
    ]


def flags(archive, out):
    settings = "--preset tiny --vae-steps 5 --batch-size 16 --device cpu"
    return "-m", "fastmmd_train", "images", "--data", archive, "--out", out, *settings.split()


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name
)
def test_resume_is_bit_identical_after(number, quick, archive, tmp_path):
    run, killed = tmp_path / "stopped", number == signal.SIGKILL
    process = processes.start(
        *flags(archive, run), "--steps", 10**6, "--log-every", 3, "--checkpoint-every", 7 if killed else 10**5
    )
    deadline = time.monotonic() + 120
    while len(read_metrics(run)) < 10 and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.02)
    with pytest.raises(OSError, match="in use by another run"):
        quick("stopped", resume=True)
    process.send_signal(number)
    errors = processes.finish(process, -9 if killed else 130)[1]
    assert "Traceback" not in errors and (killed or "--resume" in errors)
    reached = load_checkpoint(run).step
    assert reached >= 7
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 99, "lo')
    assert_same_run(quick("stopped", resume=True, steps=reached + 9), quick("whole", steps=reached + 9))


def test_a_run_stopped_before_its_first_checkpoint_starts_over(quick):
    run = quick("stopped")
    (run / "checkpoint.pt").unlink()
    with pytest.raises(FileNotFoundError, match=r"checkpoint\.pt is missing"):
        quick("stopped", resume=True)
    assert len(read_metrics(run)) == 6
    clear_results(run)
    assert_same_run(quick("stopped", resume=True), quick("whole"))


@pytest.mark.parametrize("steps_taken", [0, 5])
def test_ctrl_c_just_after_overwrite_keeps_the_old_run(steps_taken, quick, monkeypatch):
    run, calls, loss = quick(), iter(range(99)), PaperLoss.__call__
    before = {path: path.read_bytes() for path in run.rglob("*.*")}

    def interrupted(*arguments):
        if next(calls) == steps_taken:
            signal.raise_signal(signal.SIGINT)
        return loss(*arguments)

    monkeypatch.setattr(PaperLoss, "__call__", interrupted)
    with pytest.raises(KeyboardInterrupt, match="kept the old run"):
        quick(overwrite=True, steps=50, log_every=2)
    assert {path: path.read_bytes() for path in run.rglob("*.*")} == before


def test_a_full_disk_leaves_the_last_checkpoint(quick, monkeypatch):
    run = quick()

    def full(state, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"checkpoint\.pt: No space left"):
        patch.setattr(torch, "save", full)
        quick(resume=True, steps=9)
    assert load_checkpoint(run).step == 6 and not list(run.glob(".*"))
    assert_same_run(quick(resume=True, steps=9), quick("whole", steps=9))


def test_a_non_finite_loss_leaves_the_last_checkpoint(quick, monkeypatch, tmp_path):
    factors, loss = iter([1] * 5 + [torch.nan] * 9), PaperLoss.__call__
    monkeypatch.setattr(PaperLoss, "__call__", lambda *args: loss(*args) * next(factors))
    with pytest.raises(FloatingPointError, match=r"non-finite.* at step 6.*at step 4"):
        quick(steps=12, checkpoint_every=4)
    assert load_checkpoint(tmp_path / "run").step == 4


def test_changes_are_refused_by_name_but_data_may_move(quick, archive, tmp_path):
    quick(seed=1)
    with pytest.raises(ValueError, match=r"--seed was 1 and is now 0; --ridge was 0\.01 and is now 0\.1"):
        quick(resume=True, seed=0, ridge=0.1)
    with pytest.raises(ValueError, match="--steps 3 is behind"):
        quick(resume=True, steps=3)
    images = np.load(archive)["images"]
    np.save(tmp_path / "moved.npy", images)
    assert load_checkpoint(quick(resume=True, steps=7, data=tmp_path / "moved.npy")).step == 7
    images[50, 0, 0, 0] ^= 1
    np.save(tmp_path / "other.npy", images)
    with pytest.raises(ValueError, match=r"data set in .*other\.npy"):
        quick(resume=True, steps=8, data=tmp_path / "other.npy")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_run_of_each_format_samples_and_resumes(version, tmp_path):
    run = shutil.copytree(FORMAT_1.with_name(f"format-{version}"), tmp_path / "run")
    assert torch.load(run / "checkpoint.pt", weights_only=True)["format_version"] == version
    images = fastmmd_train.sample(run, 4, device="cpu")
    assert (images.int() - torch.from_numpy(np.load(run / "expected.npz")["images"])).abs().max() <= 1
    fastmmd_train.train(fastmmd_train.Config(dataset="digits", out=run, steps=52, device="cpu"), resume=True)
    assert [record["step"] for record in read_metrics(run)] == list(range(1, 53))


def test_a_stored_sharp_run_samples_without_its_encoder():
    run = FORMAT_1.with_name("format-2-sharp")
    images = fastmmd_train.sample(run, 4, device="cpu")
    assert (images.int() - torch.from_numpy(np.load(run / "expected.npz")["images"])).abs().max() <= 1


def test_a_flipped_byte_is_found(tmp_path):
    content = bytearray((FORMAT_1 / "checkpoint.pt").read_bytes())
    weights = load_checkpoint(FORMAT_1).learned.generator["project.weight"].numpy().tobytes()
    content[content.index(weights) + 9] ^= 1
    (tmp_path / "checkpoint.pt").write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        fastmmd_train.sample(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [{"recipe": "features", "encoder": "nowhere"}, {"learning_rate": 1e30}, {"widths": (10**5, 10**5)}],
    ids=str,
)
def test_an_overwrite_that_fails_leaves_the_old_run_whole(settings, quick):
    def contents():
        return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}

    run = quick()
    before = contents()
    with pytest.raises((OSError, FloatingPointError, MemoryError)):
        quick(overwrite=True, **settings)
    assert contents() == before


@pytest.mark.parametrize("name", ["config.json", "checkpoint.pt", "samples.png"])
def test_other_peoples_files_are_never_replaced(name, quick, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text('{"mine": 1}')
    with pytest.raises(FileExistsError, match="not from a fastmmd run"):
        quick(overwrite=True)
    assert [path.read_text() for path in (tmp_path / "run").iterdir()] == ['{"mine": 1}']


def test_newer_and_damaged_checkpoints_are_named(tmp_path):
    torch.save({"format_version": 99}, tmp_path / "checkpoint.pt")
    with pytest.raises(ValueError, match="format version 99"):
        fastmmd_train.sample(tmp_path)
    (tmp_path / "checkpoint.pt").write_bytes((FORMAT_1 / "checkpoint.pt").read_bytes()[:5000])
    with pytest.raises(ValueError, match="damaged"):
        fastmmd_train.sample(tmp_path)


ON_TWO_RANKS = """
import gc, torch.distributed as dist
from fastmmd_train.__main__ import main
dist.init_process_group("gloo")
for arguments in {runs}:
    main(arguments)
gc.collect()
dist.barrier()
dist.destroy_process_group()
"""


def test_two_processes_train_resume_and_share_a_clock(quick, archive, tiny_resnet, tmp_path):
    said = processes.on_ranks(2, *flags(archive, tmp_path / "parts"), "--steps", 3)
    assert said.count("device cpu × 2 processes") == 1
    # The other runs share one pair of processes, whose group the caller has started.
    runs = {
        "whole": ("--steps", 8),
        "parts": ("--steps", 8, "--resume"),
        "sharp": ("--recipe", "sharp", "--encoder", tiny_resnet, "--minutes", 5, "--steps", 3),
    }
    commands = [list(map(str, (*flags(archive, tmp_path / name)[2:], *more))) for name, more in runs.items()]
    (tmp_path / "runs.py").write_text(ON_TWO_RANKS.format(runs=commands))
    processes.on_ranks(2, tmp_path / "runs.py")
    assert load_checkpoint(tmp_path / "sharp").step == 3
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert read_metrics(tmp_path / "whole")[0]["loss"] != read_metrics(quick("alone"))[0]["loss"]
    with pytest.raises(ValueError, match="processes was 2, now 1"):
        quick("parts", resume=True, steps=9)


@pytest.mark.parametrize("fails", [False, True])
def test_the_process_group_outlives_the_parallel_model(fails, quick, monkeypatch):
    """In the other order the model frees the group while it holds the GIL, which deadlocks now and then."""
    models, alive = weakref.WeakSet(), []

    def wrap(module):
        models.add(model := torch.nn.Sequential(module))
        alive.append(len(models))
        return model

    stand_in = mock.Mock(is_initialized=lambda: False, get_rank=lambda: 0, get_world_size=lambda: 2)
    stand_in.destroy_process_group = lambda: alive.append(len(models))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("fastmmd_train._ranks.dist", stand_in)
    monkeypatch.setattr("fastmmd_train._step.DistributedDataParallel", wrap)
    if fails:
        monkeypatch.setattr("fastmmd_train._run_folder.append_metrics", mock.Mock(side_effect=OSError))
    with pytest.raises(OSError) if fails else nullcontext():
        quick()
    assert alive == [1, 0]


@pytest.mark.parametrize("hold_out", [0, 10])
def test_a_run_whose_arrays_torchvision_scaled_resumes_on_the_same_pixels(hold_out, quick, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(_datasets, "fitted", _datasets._scaled_by_torchvision)
        whole, _ = (
            quick(name, size=6, hold_out=hold_out, steps=steps) for name, steps in (("whole", 6), ("part", 3))
        )
    assert_same_run(quick("part", resume=True), whole)
