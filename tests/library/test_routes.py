"""Which route runs, and what happens when one is missing."""

import sys
import warnings

import processes
import pytest
import torch

import fastmmd
from fastmmd._engine import dispatch
from fastmmd._engine.cpu import library
from fastmmd._engine.dispatch import Device, candidates
from fastmmd._engine.task import BuildError

SHAPES = {"triton-direct": 3, "triton-fused": 128, "triton-cublas": 129}


@pytest.fixture
def fresh_plans():
    dispatch._plan.cache_clear()
    yield
    dispatch._plan.cache_clear()


@pytest.mark.parametrize("route", dispatch.ROUTES)
def test_each_route_is_taken(route, events, steer, device):
    if route.startswith("triton"):
        pytest.importorskip("triton")
        steer(device=Device("cuda", 86))
    elif route == "cpu" and library.loops is None:
        pytest.skip("the C++ loops were not built")
    else:
        device = "cpu"
        steer(without=["cpu"] if route == "torch" else [])
    dtype = torch.float64 if route == "triton-float64" else torch.float32
    fastmmd.mmd2(*torch.randn(2, 40, SHAPES.get(route, 9), device=device, dtype=dtype))
    assert events[-1] == route and ("triton:sweep" in events) == route.startswith("triton")


@pytest.mark.parametrize(
    ("capability", "features", "expected"),
    [(75, 3, "direct"), (75, 64, "cublas"), (86, 64, "fused"), (90, 128, "fused"), (120, 768, "cublas")],
)
def test_the_plan_for_a_gpu_that_is_not_there(capability, features, expected):
    gpu = Device("cuda", capability)
    assert candidates("pair_sum", "auto", gpu, False, features)[0] == f"triton-{expected}"
    assert candidates("pair_sum", "torch", gpu, False, features) == ["torch"]
    assert "torch" not in candidates("pair_sum", "triton", gpu, False, features)


def test_only_a_failure_to_build_demotes_and_only_that_route(monkeypatch, events, steer, device):
    launch = pytest.importorskip("fastmmd._engine.triton.launch")
    layout = pytest.importorskip("fastmmd._engine.triton.layout")
    real, failure = launch.run, RuntimeError("an illegal memory access")

    def run(kernel, grid, arguments, options):
        if options.get("MODE") == layout.HALVES:
            raise failure
        real(kernel, grid, arguments, options)

    monkeypatch.setattr(launch, "run", run)
    monkeypatch.setattr(dispatch, "_unbuilt", {})
    steer(device=Device("cuda", 86))
    a, b = torch.nn.functional.pad(torch.tensor([[[0.0], [1.0]], [[2.0], [4.0]]], device=device), (0, 9))
    with pytest.raises(RuntimeError, match="illegal"):
        fastmmd.mmd2(a, b, sigmas=1)
    assert not dispatch._unbuilt
    failure = BuildError("ptxas failed")
    with pytest.raises(RuntimeError, match="ptxas failed"):
        fastmmd.mmd2(a, b, backend="triton")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        values = [fastmmd.mmd2(a, b, sigmas=1).item() for _ in range(2)]
    assert values == pytest.approx([0.994278] * 2, abs=1e-6)
    assert sum("ptxas failed" in str(warning.message) for warning in caught) == 1
    assert [event for event in events if ":" not in event] == ["triton-cublas"] * 2


@pytest.mark.parametrize("names", ["cpu", "cpu-few-rows, cpu-direct triton-halves"])
def test_a_route_can_be_avoided_by_name_and_by_its_former_names(names, monkeypatch, events, fresh_plans):
    monkeypatch.setenv("FASTMMD_AVOID", names)
    fastmmd.mmd2([0.0], [1.0])
    assert events == ["torch"]
    monkeypatch.setenv("FASTMMD_AVOID", "fast")
    with pytest.raises(ValueError, match="FASTMMD_AVOID holds fast"):
        fastmmd.mmd2([[0.0, 1.0]], [[1.0, 0.0]])


def test_a_gpu_without_triton_is_told_what_to_install(monkeypatch, steer, events, fresh_plans):
    monkeypatch.setitem(sys.modules, "fastmmd._engine.triton.routes", None)
    monkeypatch.setattr(sys, "platform", "win32")
    steer(device=Device("cuda", 89))
    with pytest.warns(UserWarning, match="pip install triton-windows"):
        assert fastmmd.mmd2([0.0, 1.0], [2.0, 4.0], sigmas=1).item() == pytest.approx(0.994278, abs=1e-6)
    assert events == ["torch"]
    with pytest.raises(ImportError, match="triton-windows"):
        fastmmd.mmd2([0.0], [1.0], backend="triton")


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("fastmmd._engine.triton.launch"), "INTERPRETED", False)
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        fastmmd.mmd2([0.0], [1.0], backend="triton")


WITHOUT_PRIVATE_NAMES = """
import ctypes, runpy, sys, types, torch
from torch.autograd import forward_ad

def damaged(path):
    raise OSError("invalid ELF header")

# Torch itself needs these names, so they are hidden only while fastmmd looks them up.
hidden = [(torch._C, name) for name in ("_are_functorch_transforms_active", "_len_torch_dispatch_stack",
    "_get_tracing_state", "_is_any_autocast_enabled", "_DisableAutocast", "_FunctionBase")]
hidden += [(torch._C._functorch, "is_legacy_batchedtensor"), (torch._functorch.utils, "unwrap_dead_wrappers")]
hidden += [(torch._C._autograd, "_get_current_graph_task_keep_graph")]
hidden += [(forward_ad, "_set_fwd_grad_enabled"), (forward_ad, "_current_level")]
kept = [(owner, name, getattr(owner, name)) for owner, name in hidden]
for owner, name, _ in kept:
    delattr(owner, name)
compat = runpy.run_path("fastmmd/_engine/torch_compat.py", run_name="fastmmd._engine.torch_compat")
for owner, name, value in kept:
    setattr(owner, name, value)
sys.modules["fastmmd._engine.torch_compat"] = types.SimpleNamespace(**compat)
ctypes.PyDLL = damaged

import fastmmd
from fastmmd.__main__ import main
from torch.func import grad, jvp, vmap

a, b = torch.randn(2, 6, 2, dtype=torch.float64)
ours, exact = (lambda z, on=on: on.mmd2(a, z, sigmas=1.0) for on in (fastmmd, fastmmd.reference))
def backward(f):
    with torch.autocast("cpu"):
        return torch.autograd.grad(f(z := b.clone().requires_grad_()), z)
def dual(f):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(b, a))).tangent
for use in (backward, dual, lambda f: vmap(grad(f))(b[None]),
            lambda f: torch.autograd.functional.hessian(f, b, vectorize=True),
            lambda f: jvp(lambda z: jvp(f, (z,), (a,))[1], (b,), (a,))):
    torch.testing.assert_close(use(ours), use(exact))
main(["check", "--no-timing", "--device", "cpu"])
"""


def test_private_torch_names_and_the_loops_may_all_be_missing():
    said = processes.python("-c", WITHOUT_PRIVATE_NAMES, TRITON_INTERPRET="0")[0]
    assert "C++ loops: missing" in said and "slower than torch.compile" in said and "| torch | ok" in said
