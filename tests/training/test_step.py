"""Each speed switch leaves the loss curve as it was."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bench.iteration import OURS, build
from fastmmd._engine.cpu import library
from fastmmd._engine.recorder import recording
from fastmmd_train import _step, _timing
from fastmmd_train._models import Upsampling


def curve(device, steps=12, **switches):
    step = build(OURS, "tiny", torch.device(device), **switches)
    return [float(step(index)) for index in range(steps)]


@pytest.mark.parametrize(
    "switch",
    [
        {"channels_last": False},
        {"fused_adam": False},
        {"resident": False},
        {"cuda_graph": False},
        {"amp": "bfloat16"},
        {"amp": "float16"},
    ],
    ids=str,
)
def test_switches(switch, device):
    # Two seeds differ by several percent over these steps.
    assert curve(device, **{"amp": "off", **switch}) == pytest.approx(curve(device, amp="off"), rel=5e-3)


def test_steps_through_the_triton_kernels_match_the_cpus(device):
    pytest.importorskip("triton")
    with recording() as events:
        losses = curve(device, 3, backend="triton", amp="off")
    assert "triton-few-rows" in events and not {"cpu", "torch"} & set(events)
    assert losses == pytest.approx(curve(device, 3, backend="torch", amp="off"), rel=1e-4)


class NoReads(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.overloadpacket not in (
            torch.ops.aten._local_scalar_dense,
            torch.ops.aten.nonzero,
            torch.ops.aten.lift_fresh,
        )
        return op(*args, **(kwargs or {}))


def test_the_graph_is_captured_once_and_reads_no_value(monkeypatch):
    captures = []

    def capture(work):
        def replay():
            with NoReads():
                work()

        captures.append(work)
        return replay

    for module in (_step, _timing):
        monkeypatch.setattr(module, "capture", capture)
        monkeypatch.setattr(module, "on_side_stream", lambda work: work())
    step = build(OURS, "tiny", torch.device("cpu"), average=0.9)
    step.graphed = True
    assert [float(step(index)) for index in range(6)] == curve("cpu", 6)
    assert len(captures) == 1
    _timing.loss_seconds(step)
    assert len(captures) == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_replayed_step_does_not_synchronise():
    step = build(OURS, "tiny", torch.device("cuda"))
    for index in range(5):
        step(index)
    assert step.replay is not None
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(5)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.skipif(library.loops is None, reason="the C++ loops were not built")
def test_a_wide_layer_is_a_product_on_the_cpu(monkeypatch):
    layer, maps = Upsampling(512, 512, bias=False), torch.randn(2, 512, 3, 2, requires_grad=True)

    def results():
        output = layer(maps)
        return output, *torch.autograd.grad(output.square().sum(), [maps, layer.weight])

    expected = results()
    layer.to(memory_format=torch.channels_last)
    monkeypatch.delattr(torch.nn.functional, "conv_transpose2d")
    torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("preset", ["tiny", "paper"])
def test_each_figure_of_the_last_lines_names_its_hardware_and_model(preset, monkeypatch):
    step = build(OURS, preset, torch.device("cpu"), widths=(8, 8, 8, 8))
    monkeypatch.setattr(_timing, "loss_seconds", lambda step: 0.005)
    monkeypatch.setattr(_timing, "device_name", lambda device: "Some CPU")
    ours, share, paper = _timing.timing_lines(step, [9.0, 0.04, 0.02])
    assert ours.startswith(f"40.0 ms per iteration (median of 3) on Some CPU, for preset {preset}")
    assert share.endswith("5.00 ms: 12.5% of an iteration")
    assert (
        "0.25 s per iteration on an RTX 2080 Ti" in paper
        and "only --preset paper is our reconstruction" in paper
    )
