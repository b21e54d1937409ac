"""The Triton kernels: which run, how many launches a loss takes, and their compiled code without a GPU."""

import json
from functools import partial

import processes
import pytest
import torch

import fastmmd
from bench import regimes
from bench.regimes import relative_error, value_and_gradients
from fastmmd import reference
from fastmmd.kernels import Energy, Gaussian

pytest.importorskip("triton")

from bench.kernels import count
from bench.stand_in import SHARED_MEMORY
from fastmmd._engine.triton import launch, problem

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SWEEP = {"anchors", "pack", "sweep", "finish", "total"}


@pytest.mark.parametrize(
    ("call", "features", "expected"),
    [
        *((fastmmd.mmd2, features, SWEEP) for features in (3, 21, 200)),
        (partial(fastmmd.mmd2, sigmas="ladder"), 21, SWEEP | {"moments", "variance"}),
        (partial(fastmmd.mmd2, sigmas="median"), 21, SWEEP | {"matrix", "count", "median"}),
        (fastmmd.rbf_gram, 21, SWEEP | {"matrix"}),
        (fastmmd.hsic, 21, SWEEP - {"total"} | {"matrix", "count", "median", "centre"}),
    ],
)
def test_each_call_reaches_its_kernels(call, features, expected, events, device):
    a, b = torch.randn(2, 40, features, device=device, requires_grad=True)
    call(a, b, backend="triton").sum().backward()
    assert {
        event[7:] for event in events if event.startswith("triton:")
    } == expected and "torch" not in events


@pytest.mark.parametrize("both", [False, True], ids=["one gradient", "both"])
@pytest.mark.parametrize(
    ("loss", "rows", "features", "most"),
    [
        *(
            (loss, rows, features, 12)
            for loss in ("mmd2", "rke", "cached cmmd")
            for rows, features in ((64, 3), (1024, 128), (16_384, 128))
        ),
        *(
            (loss, rows, features, 16)
            for loss in ("mmd2", "rke", "cached cmmd")
            for rows, features in ((64, 3072), (2048, 768))
        ),
        *((loss, rows, 128, 20) for loss in ("ladder", "per_sigma") for rows in (1024, 16_384)),
        ("ladder", 2048, 768, 20),
        *(
            (loss, rows, features, 30)
            for loss in ("cmmd, two draws", "hsic")
            for rows, features in ((64, 1), (2048, 128))
        ),
        ("hsic", 2048, 768, 30),
        ("cmmd, two draws", 1024, 768, 30),
    ],
)
def test_launches_with_torchs_own(loss, rows, features, most, both):
    launches = count(loss, rows, features, both=both).launches
    assert "sweep" in launches and len(launches) <= most, launches


@pytest.mark.parametrize("capability", [75, 89])
@pytest.mark.parametrize("features", [3, 64, 768, 3072])
def test_large_losses_take_four_launches_a_tile_and_a_bounded_workspace(features, capability):
    launches, workspace = count("mmd2", 16_384, features, capability)
    assert 0 < workspace <= 256e6
    tiles = launches.count("sweep") - 1  # One is the float64 redo.
    assert tiles <= 64 and len(launches) <= 16 + 4 * (tiles - 1)


def test_without_triton_a_loss_takes_about_the_launches_of_an_eager_one():
    ours, eager = (
        len(count(loss, 1024, 128).launches) for loss in ("mmd2 without Triton", "eager textbook mmd2")
    )
    assert ours <= 3 * eager


@pytest.fixture
def gates(monkeypatch):
    """Whether each float32 sweep of the test asked for the float64 redo."""
    seen, redo = [], problem.Sweep.in_float64

    def noted(sweep, gate=None):
        seen.append(gate is not None and bool(gate.any()))
        redo(sweep, gate)

    monkeypatch.setattr(problem.Sweep, "in_float64", noted)
    return seen


@pytest.mark.parametrize("name", regimes.everyday_sets(10, 10))
@pytest.mark.parametrize(
    ("features", "kernel"),
    [(128, Gaussian(fastmmd.PAPER_SIGMAS)), (48, Gaussian("ladder")), (200, Energy())],
    ids=str,
)
def test_everyday_data_need_no_float64(name, features, kernel, gates, events, device):
    a, b = regimes.everyday_sets(250, features)[name]
    for backend, place in (("triton", device), ("torch", "cpu")):
        value, (gradient,) = value_and_gradients(
            partial(fastmmd.mmd2, a.to(place), kernel=kernel, backend=backend), b.to(place)
        )
        assert gates == [False] and "cpu:float64" not in events
        if name == "a NaN":
            assert value.isnan() and gradient.isnan().any()
            continue
        truth, (true_gradient,) = value_and_gradients(
            partial(fastmmd.mmd2, a.double(), kernel=kernel), b.double()
        )
        events.clear()
        size = torch.cdist(a, b).mean().clamp(min=1).item() if isinstance(kernel, Energy) else 1
        assert value.item() == pytest.approx(truth.item(), rel=3e-5, abs=3e-7 * size)
        assert relative_error(gradient, true_gradient) <= 1e-4


def test_only_the_problems_that_cancel_are_redone(monkeypatch, device):
    a, noise = torch.randn(2, 2, 60, 20, device=device)
    b, seen, redo = (
        a + noise * torch.tensor([1, 1e-4], device=device)[:, None, None],
        [],
        problem.Sweep.in_float64,
    )
    monkeypatch.setattr(
        problem.Sweep, "in_float64", lambda sweep, gate: seen.extend(gate.tolist()) or redo(sweep, gate)
    )
    gradient = value_and_gradients(partial(fastmmd.mmd2, a, batch_dims=1, backend="triton"), b)[1][0]
    assert seen == [0, 1]
    for index in range(2):
        expected = value_and_gradients(partial(reference.mmd2, a[index]), b[index].double())[1][0]
        assert relative_error(gradient[index], expected) <= 1e-5


@pytest.mark.parametrize("learning", ["a", "b", "ab", ""])
@pytest.mark.parametrize("features", [20, 130])
def test_several_turns_panels_and_draws(features, learning, monkeypatch, poisoned_memory, device):
    monkeypatch.setattr(problem, "MOST_PANEL_ROWS", 256)
    a, b, _ = regimes.make("clusters", 270, 540, features)
    weights = torch.rand(270, 270) + 9 * torch.eye(270)

    def results(backend, device, dtype):
        sets = [
            rows.to(device, dtype).requires_grad_(name in learning)
            for name, rows in zip("ab", (a, b), strict=True)
        ]
        cmmd = fastmmd.cmmd(
            sets[0], None, sets[1], weights=weights.to(device), draws=2, sigmas=9.0, backend=backend
        )
        mmd2 = fastmmd.mmd2(*sets, sigmas=9.0, backend=backend)
        wanted = [rows for rows in sets if rows.requires_grad]
        return [
            part
            for value in (cmmd, mmd2)
            for part in (value, *(torch.autograd.grad(value, wanted) if wanted else ()))
        ]

    assert (
        max(
            map(
                relative_error,
                results("triton", device, torch.float32),
                results("torch", "cpu", torch.float64),
            )
        )
        <= 3e-5
    )


@pytest.mark.parametrize("rows", [2, 3, 8, 41])
@pytest.mark.parametrize("data", ["normal", "ties", "mostly equal"])
def test_the_median_is_exact(rows, data, backend, device):
    points = {
        "normal": torch.randn(rows, 2),
        "ties": torch.arange(rows) % 3.0,
        "mostly equal": torch.eye(rows)[0] * 3,
    }[data]
    distances = torch.pdist(points.reshape(rows, -1).double())
    median = distances.quantile(0.5) if distances.quantile(0.5) else distances[distances > 0].quantile(0.5)
    found = fastmmd.rbf_gram(points.to(device), sigmas="median", backend=backend)
    torch.testing.assert_close(
        found.cpu(), reference.rbf_gram(points, sigmas=median).float(), rtol=0, atol=2e-6
    )


@pytest.mark.parametrize("features", [3, 20, 130])
def test_tritons_interpreter_gives_what_the_quick_runner_does(features, request):
    a, b, _ = regimes.make("clusters", 30, 30, features)
    y = regimes.conditions("dense", 30)

    def loss(a, b):
        if features == 3:
            return fastmmd.hsic(a, b, backend="triton")
        return fastmmd.cmmd(
            a, y, b if features == 20 else a + 1e-4 * b.sin(), sigmas="ladder", backend="triton"
        )

    value, gradients = value_and_gradients(loss, a, b)
    request.getfixturevalue("interpreter")
    torch.testing.assert_close(value_and_gradients(loss, a, b), (value, gradients), rtol=1e-4, atol=1e-6)


def test_arguments_do_not_make_triton_compile_anew():
    assert all(
        number % 2 and abs(number) > 1 << 32 for number in launch.encoded(0.0, 1.0, -2.0, 1e-200, 3e38)
    )


def run_as_ptx(*groups):
    return json.loads(
        processes.python("tests/compiled_kernels.py", *groups, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="")[
            0
        ]
    )


def assert_right(results):
    for name, result in results.items():
        assert result["value"] <= 1 and result["gradient"] <= 1e-4 and not result["faults"], (name, result)


def test_the_compiled_fused_sweep_is_right_and_has_no_cliff():
    results = run_as_ptx("fused", "control")
    assert any("race" in fault for fault in results.pop("no barriers")["faults"])
    assert_right(results)
    plain = results["plain"]
    assert [name for name, result in results.items() if result["redone"]] == ["close"]
    assert all(result["compilations"] == plain["compilations"] for result in results.values())
    assert plain["float64 instructions"] <= plain["instructions"] / 100
    for name, result in results.items():
        assert result["instructions"] <= (10 if name == "close" else 2) * plain["instructions"], name


def test_the_other_compiled_kernels_are_right():
    results = run_as_ptx("others")
    assert_right(results)
    assert {"matrix", "count", "median", "centre"} <= set(results["hsic"]["kernels"])


def test_the_sweep_fits_the_oldest_and_the_newest_gpus():
    found = json.loads(
        processes.python("-m", "bench.kernels", 75, 90, "--features", 128, "--json", TRITON_INTERPRET="0")[0]
    )
    for gpu, sweeps in found.items():
        assert sweeps["128 features"]["tensor cores"] == (gpu != "sm_75")
        assert all(
            sweep["shared"] <= SHARED_MEMORY[int(gpu[3:])] and sweep["spilled"] <= 512
            for sweep in sweeps.values()
        ), sweeps
