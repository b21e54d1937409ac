"""Which route runs, and what happens when one is missing."""

import sys
import warnings
from functools import partial
from unittest import mock

import processes
import pytest
import torch

import fastmmd
from bench import accuracy
from bench.regimes import relative_error, value_and_gradients
from fastmmd import reference
from fastmmd._engine import plans
from fastmmd._engine.cpu import library, sources
from fastmmd._engine.operands import Device
from fastmmd._engine.task import BuildError, Task
from fastmmd.kernels import Gaussian

SHAPES = {"triton-few-rows": (40, 30), "triton-direct": (140, 3), "triton-tiled": (140, 129)}


@pytest.fixture(params=plans.ROUTES)
def route(request, steer, device):
    """Each route, with the device and the (rows, features) that take it."""
    name = request.param
    if name.startswith("triton"):
        pytest.importorskip("triton")
        steer(device=Device("cuda", 86), without=plans.TRITON_ROUTES[:-1] if name == "triton-float64" else [])
    elif name == "cpu" and library.loops is None:
        pytest.skip("the C++ loops were not built")
    else:
        device = "cpu"
        steer(without=["cpu"] if name == "torch" else [])
    return name, device, SHAPES.get(name, (140, 9))


def test_each_route_is_taken(route, events):
    name, device, shape = route
    fastmmd.mmd2(*torch.randn(2, *shape, device=device))
    assert events[-1] == name and ("triton:finish" in events) == name.startswith("triton")


FAULTS = {
    "none": lambda outputs: None,
    "a NaN in the second gradient": lambda outputs: outputs[2].view(-1)[-1:].fill_(torch.nan),
    "a NaN in the value": lambda outputs: outputs[0].fill_(torch.nan),
    "a wrong sign": lambda outputs: outputs[2].neg_(),
    "a dropped block": lambda outputs: None,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_accuracy_tests_see_a_fault_in_each_route(route, fault, monkeypatch):
    (name, device, (rows, features)), plan_on, struck = route, plans._plan_on, []

    def faulty(candidate, request):
        if request.operation != "pair_sum" or candidate != name:
            return plan_on(candidate, request)
        run = plan_on(candidate, request)

        def with_fault(operands, addresses):
            run(operands, addresses)
            if request.task.grad_b:
                struck.append(FAULTS[fault](operands))

        return run and with_fault

    if fault == "a dropped block":
        scales = Task.scales
        monkeypatch.setattr(
            Task,
            "scales",
            lambda task, n, m: (scales(task, n, m)[0] * (task.blocks == "own"), *scales(task, n, m)[1:]),
        )
    monkeypatch.setattr(plans, "_plan_on", faulty)
    found = accuracy.errors("plain", (rows, rows, features), "auto", device)
    assert struck and accuracy.is_within_bounds(found, "plain") == (fault == "none")


@pytest.mark.parametrize(
    ("capability", "shape", "expected"),
    [
        *((75, (64, 3072), "few-rows"), (75, (200, 3), "direct"), (75, (200, 64), "tiled")),
        *((86, (129, 64), "fused"), (90, (200, 128), "fused"), (120, (200, 768), "tiled")),
    ],
)
def test_the_plan_for_a_gpu_that_is_not_there(capability, shape, expected, events):
    pytest.importorskip("triton")
    from launches import empty, work_of

    for backend in "auto", "triton", "torch":
        work_of(partial(fastmmd.mmd2, backend=backend), empty(*shape), empty(*shape), capability=capability)
    assert events == [f"triton-{expected}"] * 2 + ["torch"]


@pytest.fixture
def failing(monkeypatch, steer):
    """Makes the building of a program fail if any of its launches meets a condition."""
    program = pytest.importorskip("fastmmd._engine.triton.program")
    monkeypatch.setattr(plans, "_unbuilt", set())
    steer(device=Device("cuda", 86))
    build = program.Program.__init__

    def set_failure(condition, failure):
        def checked(made, launches, *others):
            if any(map(condition, launches)):
                raise failure
            build(made, launches, *others)

        monkeypatch.setattr(program.Program, "__init__", checked)

    return set_failure


def test_only_a_failure_to_build_demotes_and_only_that_route(failing, events, device):
    a, b = torch.nn.functional.pad(torch.tensor([[[0.0], [1.0]], [[2.0], [4.0]]], device=device), (0, 9))
    failing(lambda launch: launch.name == "few_rows_sweep", RuntimeError("an illegal memory access"))
    with pytest.raises(RuntimeError, match="illegal"):
        fastmmd.mmd2(a, b, sigmas=1)
    assert not plans._unbuilt
    failing(lambda launch: launch.name == "few_rows_sweep", BuildError("ptxas failed"))
    with pytest.raises(RuntimeError, match="ptxas failed"):
        fastmmd.mmd2(a, b, backend="triton")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        values = [fastmmd.mmd2(a, b, sigmas=1).item() for _ in range(2)]
    assert values == pytest.approx([0.994278] * 2, abs=1e-6)
    assert sum("ptxas failed" in str(warning.message) for warning in caught) == 1
    assert [event for event in events if ":" not in event] == ["triton-fused"] * 2


@pytest.mark.filterwarnings("ignore:fastmmd cannot build")
@pytest.mark.parametrize("broken", ["every kernel", "a second variant", "the backward pass"])
@pytest.mark.parametrize("loss", ["hsic", "cmmd"])
def test_whatever_cannot_be_built_gives_way(loss, broken, failing, events, device):
    x, y = torch.randn(2, 9, 12, device=device)
    options = {"kernel": Gaussian(4.0), "y_kernel": Gaussian(4.0)}

    def call(on, z):
        return on.hsic(x, z, **options) if loss == "hsic" else on.cmmd(x, y, z, **options)

    if broken == "a second variant":
        call(fastmmd, y)
    conditions = {
        "every kernel": lambda launch: True,
        "a second variant": lambda launch: launch.arguments.get("gradients") is not None,
        "the backward pass": lambda launch: launch.name == "scale",
    }
    failing(conditions[broken], BuildError("ptxas failed"))
    # On a CPU, only a named backend scales by a route.
    with mock.patch.object(torch.Tensor, "is_cpu", False):
        found = value_and_gradients(partial(call, fastmmd), y)
    expected = value_and_gradients(partial(call, reference), y.double())
    assert (
        plans._unbuilt
        and max(map(relative_error, (found[0], *found[1]), (expected[0], *expected[1]))) <= 1e-5
    )


def test_a_route_can_be_avoided_by_name(monkeypatch, events):
    monkeypatch.setenv("FASTMMD_AVOID", "cpu, triton-fused fast")
    with pytest.warns(UserWarning, match="FASTMMD_AVOID holds fast, which is no route"):
        fastmmd.mmd2([0.0], [1.0])
    assert events == ["torch"]


def test_a_gpu_without_triton_is_told_what_to_install(monkeypatch, steer, events):
    monkeypatch.setitem(sys.modules, "fastmmd._engine.triton.routes", None)
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(plans, "_unbuilt", set())
    steer(device=Device("cuda", 89))
    with pytest.warns(RuntimeWarning, match="pip install triton-windows") as caught:
        assert fastmmd.mmd2([0.0, 1.0], [2.0, 4.0], sigmas=1).item() == pytest.approx(0.994278, abs=1e-6)
    assert events == ["torch"] and len(caught) == 1
    with pytest.raises(ImportError, match="triton-windows"):
        fastmmd.mmd2([0.0], [1.0], backend="triton")


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("fastmmd._engine.triton.routes"), "INTERPRETED", False)
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        fastmmd.mmd2([0.0], [1.0], backend="triton")


@pytest.mark.skipif(library.loops is None, reason="the C++ loops were not built")
def test_loops_built_from_other_sources_are_refused(monkeypatch):
    monkeypatch.setattr(sources, "digest", lambda: 1)
    with pytest.raises(OSError, match="another version"):
        library.load(library.instruction_set())


WITHOUT_PRIVATE_NAMES = """
import ctypes, runpy, sys, types, torch
from torch.autograd import forward_ad

def damaged(path):
    raise OSError("invalid ELF header")

# Torch itself needs these names, so they are hidden only while fastmmd looks them up.
hidden = [(torch._C, name) for name in ("_are_functorch_transforms_active", "_len_torch_dispatch_stack",
    "_get_tracing_state")]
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
