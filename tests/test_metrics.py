from unittest import mock

import pytest
import torch

import fastmmd

pytest.importorskip("torchmetrics")

from fastmmd import metrics
from fastmmd.metrics import KID, MMD, ModeCount


def test_batches_are_not_averaged():
    metric, rows = MMD(sigmas=1), torch.arange(4.0)
    for a, b in zip(rows.split(2), rows.flip(0).split(2), strict=True):
        metric.update(a, b)
    assert metric.compute().item() == pytest.approx(0, abs=3e-7)


@pytest.mark.parametrize("size", [1, 7, 50])
@pytest.mark.parametrize("unbiased", [False, True])
def test_any_batching_gives_the_whole_value(size, unbiased, device):
    a, b = torch.randn(23, 2, 3, device=device), torch.randn(17, 2, 3, device=device) + 1
    both, fixed, modes = MMD(unbiased=unbiased), MMD(b, unbiased=unbiased), ModeCount(sigma=[1, 2])
    both.update(b=b)
    for batch in a.split(size):
        buffer = batch.clone()
        for metric in (both, fixed, modes):
            metric.update(buffer)
        buffer.zero_()
    for metric in (both, fixed):
        torch.testing.assert_close(metric.compute(), fastmmd.mmd2(a, b, unbiased=unbiased))
    torch.testing.assert_close(modes.compute(), fastmmd.mode_count(a, sigma=[1, 2]))


def test_the_references_own_term_is_computed_once():
    metric = MMD(torch.randn(31, 2), sigmas="median")
    with mock.patch.object(metrics, "pair_sum", wraps=metrics.pair_sum) as pair_sum:
        for _ in range(3):
            metric(torch.randn(5, 2))
            metric.compute()
            metric.reset()
    assert [call.args[1].shape[1] for call in pair_sum.call_args_list].count(31) == 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_compute_needs_rows():
    with pytest.raises(ValueError, match="call update"):
        MMD().compute()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rows_are_not_rounded_with_the_model(dtype):
    rows = torch.tensor([1000.1, 1000.2, 1001.3, 1001.9])
    model = torch.nn.ModuleList([MMD(reference=rows, sigmas=1)])
    model[0].update(rows[:2])
    model.to(dtype)[0].update(rows[2:])
    assert model[0].set_dtype(dtype).compute().item() == pytest.approx(0, abs=3e-7)


def test_a_short_or_bad_batch_loses_nothing():
    a, b = torch.randn(7, 2), torch.randn(9, 2)
    for metric, expected in (
        (MMD(b, unbiased=True), fastmmd.mmd2(a, b, unbiased=True)),
        (KID(b), fastmmd.kid(a, b).value),
    ):
        each = [torch.as_tensor(metric(batch)).flatten()[0] for batch in a.split([4, 1, 2])]
        assert [value.isnan().item() for value in each] == [False, True, False]
        with pytest.raises(ValueError, match="3 features"):
            metric(torch.randn(4, 3))
        assert torch.as_tensor(metric.compute()).flatten()[0].item() == pytest.approx(
            float(expected), rel=1e-5
        )


def test_rows_kept_on_the_cpu_meet_a_reference_elsewhere(device):
    a, b = torch.randn(2, 9, 2, device=device)
    metric = MMD(b, kernel=fastmmd.kernels.Energy(), compute_on_cpu=True).to(device)
    metric.update(a)
    assert metric.compute().item() == pytest.approx(
        fastmmd.mmd2(a, b, kernel=fastmmd.kernels.Energy()).item()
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
