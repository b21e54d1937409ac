"""How many launches, blocks and bytes a loss takes on a GPU. None of it needs one."""

from functools import partial

import pytest
import torch

import fastmmd
from bench import rivals
from fastmmd._engine.recorder import recording
from fastmmd.kernels import Energy

pytest.importorskip("triton")

from launches import empty, work_of

LOSSES = {
    "mmd2": fastmmd.mmd2,
    "rke": lambda a, b: fastmmd.rke(b, sigma=2.0),
    "cmmd": lambda a, b: fastmmd.cmmd(a, empty(len(a), 64), b),
    "cached cmmd": lambda a, b: fastmmd.cmmd(a, None, b, weights=empty(len(a), len(a))),
    "labels": lambda a, b: fastmmd.cmmd(a, empty(len(a), dtype=torch.int64), b),
    "ladder": partial(fastmmd.mmd2, sigmas="ladder"),
    "per_sigma": partial(fastmmd.mmd2, per_sigma=True),
    "two draws": lambda a, b: fastmmd.cmmd(a, empty(len(a), 3), b, draws=2, kernel=Energy(), ridge=1),
    "hsic": fastmmd.hsic,
    "cka": fastmmd.cka,
}


def count(loss, rows, features, both=False, capability=89):
    a = empty(rows, features, requires_grad=both)
    b = empty(rows * (1 + ("draws" in loss)), features, requires_grad=True)
    return work_of(LOSSES[loss], a, b, capability=capability)


@pytest.mark.parametrize("capability", [75, 89])
def test_the_papers_call_is_five_launches_of_ours_that_fill_the_device(capability):
    work = count("cmmd", 64, 3072, capability=capability)
    assert work.names == ["differences", "solve", "few_rows_sweep", "finish", "scale"]
    assert min(work.blocks("differences") + work.blocks("sweep")) >= 128


@pytest.mark.parametrize("features", [1, 9, 50_000])
@pytest.mark.parametrize("rows", [1, 9, 128])
@pytest.mark.parametrize("loss", ["mmd2", "cmmd", "cached cmmd", "labels", "two draws"])
def test_few_rows_take_at_most_five_launches(loss, rows, features):
    work = count(loss, rows, features)
    assert len(work.launches) <= 5 and not work.torch_ops, work.names


@pytest.mark.parametrize("shape", [(2, 20_000, 1), (50, 1000, 3), (8, 64, 50_000), (128, 10, 100)], ids=str)
def test_a_score_reads_its_draws_where_they_lie(shape):
    with recording() as events:
        work = work_of(fastmmd.kernel_score, empty(*shape[1:]), empty(*shape, requires_grad=True))
    assert set(events) == {"triton-few-rows"} and len(work.launches) == 4 and not work.torch_ops
    assert max(work.workspaces) <= 256e6


def test_a_large_solve_leaves_torch_only_its_factor_and_substitutions():
    assert count("cmmd", 300, 500).torch_ops == ["linalg_cholesky_ex", "cholesky_solve", "cholesky_solve"]


@pytest.mark.parametrize("sigmas", [None, "ladder", "median"])
def test_row_weights_need_no_op_of_torchs(sigmas):
    loss = partial(fastmmd.mmd2, a_weights=empty(200), sigmas=sigmas)
    assert not work_of(loss, empty(200, 30), empty(200, 30, requires_grad=True)).torch_ops


@pytest.mark.parametrize("both", [False, True], ids=["one gradient", "both"])
@pytest.mark.parametrize(
    ("loss", "rows", "features", "most"),
    [
        *(
            (loss, rows, features, 12)
            for loss in ("mmd2", "rke", "cached cmmd")
            for rows, features in ((1024, 3), (1024, 128), (16_384, 128), (2048, 768))
        ),
        *(
            (loss, rows, features, 16)
            for loss in ("ladder", "per_sigma")
            for rows, features in ((16_384, 128), (2048, 768))
        ),
        *((loss, 2048, features, 30) for loss in ("two draws", "hsic") for features in (1, 128, 768)),
    ],
)
def test_launches_with_torchs_own(loss, rows, features, most, both):
    work = count(loss, rows, features, both)
    assert len(work.names) <= most, work.names


@pytest.mark.parametrize("features", [1, 8, 9, 64, 128, 129, 3072])
@pytest.mark.parametrize("rows", [1024, 1500])
@pytest.mark.parametrize("loss", ["mmd2", "rke", "cached cmmd", "hsic"])
def test_a_thousand_rows_fill_the_device(loss, rows, features):
    work = count(loss, rows, features)
    assert min(work.blocks("sweep") + work.blocks("products")) >= 128


@pytest.mark.parametrize("capability", [75, 89])
@pytest.mark.parametrize("features", [3, 64, 768, 3072])
@pytest.mark.parametrize(("loss", "rows"), [("mmd2", 16_384), ("hsic", 4096), ("cka", 4000), ("hsic", 9000)])
def test_large_losses_have_a_bounded_workspace(loss, rows, features, capability):
    work = count(loss, rows, features, True, capability)
    assert 0 < max(work.workspaces) <= 256e6


@pytest.mark.parametrize(
    "shape", [(4096, 4, 3072), (200_000, 4, 3), (200_000, 4, 40), (781, 64, 3072), (64, 2000, 300)], ids=str
)
def test_a_whole_batch_has_that_workspace(shape):
    work = work_of(partial(fastmmd.mmd2, batch_dims=1), empty(*shape), empty(*shape, requires_grad=True))
    assert max(work.workspaces) <= 256e6


def test_many_draws_have_that_workspace():
    loss = partial(fastmmd.cmmd, draws=400, kernel=Energy(), ridge=1)
    work = work_of(loss, empty(64, 300), empty(64, 3), empty(400 * 64, 300, requires_grad=True))
    assert max(work.workspaces) <= 256e6 and "solve" in work.names and not work.torch_ops


def test_a_global_setting_changes_no_launch():
    before, expected = torch.get_float32_matmul_precision(), count("mmd2", 2048, 768).launches
    torch.set_float32_matmul_precision("high")
    try:
        assert count("mmd2", 2048, 768).launches == expected
    finally:
        torch.set_float32_matmul_precision(before)


def test_without_triton_a_loss_takes_about_the_launches_of_an_eager_one():
    ours, eager = (
        len(work_of(loss, empty(1024, 128), empty(1024, 128, requires_grad=True)).names)
        for loss in (partial(fastmmd.mmd2, backend="torch"), rivals.mmd2)
    )
    assert ours <= 3 * eager
