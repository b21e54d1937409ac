"""The Triton kernels' source, run on NumPy: which run, when they need float64, and how work is cut up."""

from functools import partial

import pytest
import torch

import fastmmd
from bench import regimes
from bench.regimes import relative_error, value_and_gradients
from fastmmd import reference
from fastmmd._engine.operands import Device
from fastmmd.kernels import Energy, Gaussian, Linear, Polynomial

pytest.importorskip("triton")

from fastmmd._engine.triton import dependence, program, sweeps

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
ENDING = {"finish", "scale"}
SWEEP = {"anchors", "pack", "product_sweep", "gather"} | ENDING


def weighted_mmd2(a, b, **how):
    return fastmmd.mmd2(a, b, a_weights=a.detach()[:, 0].abs(), **how)


@pytest.mark.parametrize(
    ("call", "shape", "expected"),
    [
        (fastmmd.mmd2, (40, 3), {"differences", "short_rows_sweep"} | ENDING),
        (fastmmd.mmd2, (40, 21), {"differences", "few_rows_sweep"} | ENDING),
        (fastmmd.mmd2, (130, 3), {"differences", "short_rows_sweep", "gather"} | ENDING),
        (fastmmd.mmd2, (130, 21), SWEEP),
        (fastmmd.mmd2, (130, 200), SWEEP | {"products"}),
        (partial(fastmmd.mmd2, sigmas="ladder"), (130, 21), SWEEP | {"moments", "variance"}),
        (partial(fastmmd.mmd2, sigmas="median"), (130, 21), SWEEP | {"products", "count", "median"}),
        (weighted_mmd2, (130, 21), SWEEP | {"shares"}),
        (fastmmd.rbf_gram, (130, 21), SWEEP - {"scale"} | {"products"}),
        (fastmmd.hsic, (130, 21), SWEEP | {"products", "count", "median", "centre", "centred_weights"}),
        (lambda a, b, **how: fastmmd.cmmd_weights(a, **how), (40, 2), {"differences", "solve", "finish"}),
    ],
)
def test_each_call_reaches_its_kernels(call, shape, expected, events, device):
    a, b = torch.randn(2, *shape, device=device, requires_grad=True)
    call(a, b, backend="triton").sum().backward()
    assert {event[7:] for event in events if event.startswith("triton:")} == expected
    assert "torch" not in events and "cpu" not in events


@pytest.fixture
def redone(monkeypatch, device):
    """For each problem of each pair sum, whether it took the float64 sweep, which then writes its totals."""
    if device == "cuda":
        pytest.skip("it looks between the launches")
    seen, interpret = [], program.interpret

    def noted(launch, arguments):
        if launch.name != "finish" or arguments["sums"] is None:
            return interpret(launch, arguments)
        totals = arguments["redo"].totals.fill_(torch.inf)
        interpret(launch, arguments)
        seen.extend((totals.view(-1, arguments["sweep"].grid.programs)[:, 0] != torch.inf).tolist())

    monkeypatch.setattr(program, "interpret", noted)
    return seen


@pytest.mark.parametrize("name", regimes.everyday_sets(10, 10))
@pytest.mark.parametrize(
    ("rows", "features", "kernel"),
    [
        (250, 128, Gaussian(fastmmd.PAPER_SIGMAS)),
        (250, 48, Gaussian("ladder")),
        (250, 200, Energy()),
        (64, 200, Gaussian(fastmmd.PAPER_SIGMAS)),
    ],
    ids=str,
)
def test_everyday_data_need_no_float64(name, rows, features, kernel, redone, events, device):
    a, b = regimes.everyday_sets(rows, features)[name]
    for backend, place in (("triton", device), ("torch", "cpu")):
        value, (gradient,) = value_and_gradients(
            partial(fastmmd.mmd2, a.to(place), kernel=kernel, backend=backend), b.to(place)
        )
        assert redone == [False] and "cpu:float64" not in events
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


def test_only_the_problems_that_cancel_are_redone(redone, device):
    a, noise = torch.randn(2, 2, 60, 20, device=device)
    b = a + noise * torch.tensor([1, 1e-4], device=device)[:, None, None]
    gradient = value_and_gradients(partial(fastmmd.mmd2, a, batch_dims=1, backend="triton"), b)[1][0]
    assert redone == [False, True]
    for index in range(2):
        expected = value_and_gradients(partial(reference.mmd2, a[index]), b[index].double())[1][0]
        assert relative_error(gradient[index], expected) <= 1e-5


@pytest.mark.parametrize("differentiated", ["a", "b", "ab", ""])
@pytest.mark.parametrize("features", [2, 20, 130])
def test_several_stripes_panels_slabs_and_draws(
    features, differentiated, monkeypatch, poisoned_memory, device
):
    for name in "PANEL_BYTES", "HALVES_BYTES":
        monkeypatch.setattr(sweeps, name, 1 << 19)
    monkeypatch.setattr(sweeps, "PARTIAL_BYTES", 1 << 17)
    a, b, _ = regimes.make("clusters", 270, 540, features)
    weights = torch.rand(270, 270) + 9 * torch.eye(270)

    def results(backend, device, dtype):
        sets = [
            rows.to(device, dtype).requires_grad_(name in differentiated)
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
def test_tritons_interpreter_gives_what_the_quick_runner_does(features, request, steer):
    a, b, _ = regimes.make("clusters", 12, 12, features)
    y = regimes.conditions("dense", 12)
    steer(without=["triton-few-rows"] if features == 130 else [])

    def loss(a, b):
        if features == 3:
            return fastmmd.hsic(a, b, backend="triton")
        return fastmmd.cmmd(
            a, y, b if features == 20 else a + 1e-4 * b.sin(), sigmas="ladder", backend="triton"
        )

    value, gradients = value_and_gradients(loss, a, b)
    request.getfixturevalue("interpreter")
    torch.testing.assert_close(value_and_gradients(loss, a, b), (value, gradients), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("shape", [(3, 20), (130, 20)], ids=str)
def test_a_batch_in_rounds_gives_the_same(shape, monkeypatch, events, steer, device):
    (a, b), y = torch.randn(2, 5, *shape, device=device), torch.randn(5, shape[0], 2, device=device)
    sigmas, upstream = 2 + torch.rand(5, 2, device=device), torch.randn(5, device=device)

    def results():
        def loss(a, b):
            how = {"batch_dims": 1, "backend": "triton"}
            return (fastmmd.cmmd(a, y, b, sigmas=sigmas, **how) + fastmmd.hsic(a, y, **how)) * upstream

        events.clear()
        return value_and_gradients(loss, a, b), events.count("triton:finish")

    expected, launches = results()
    monkeypatch.setattr(program, "WORKSPACE_BYTES", 1)
    steer()
    found, more_launches = results()
    assert more_launches == 5 * launches
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("kernel", [Gaussian(5.0), Polynomial(), Linear()], ids=str)
def test_hsic_a_panel_at_a_time(kernel, monkeypatch, poisoned_memory, events, device):
    monkeypatch.setattr(dependence, "MOST_WHOLE_ROWS", 0)
    monkeypatch.setattr(dependence, "PANEL_BYTES", 1)
    x = torch.randn(270, 140)
    y, options = x[:, :3] + torch.randn(270, 3), {"kernel": kernel, "y_kernel": kernel, "unbiased": True}
    found = value_and_gradients(
        partial(fastmmd.hsic, **options, backend="triton"), x.to(device), y.to(device)
    )
    expected = value_and_gradients(partial(reference.hsic, **options), x.double(), y.double())
    assert events.count("triton:centred_weights") == 3
    assert max(map(relative_error, (found[0], *found[1]), (expected[0], *expected[1]))) <= 1e-4


@pytest.mark.parametrize("regime", ["plain", "clusters"])
def test_a_gpu_without_tensor_cores(regime, steer, events, device):
    steer(device=Device("cuda", 75))
    a, b, _ = regimes.make(regime, 140, 131, 70)
    found = value_and_gradients(fastmmd.mmd2, a.to(device), b.to(device))
    expected = value_and_gradients(reference.mmd2, a.double(), b.double())
    assert "triton-tiled" in events
    assert max(map(relative_error, (found[0], *found[1]), (expected[0], *expected[1]))) <= 1e-5


def test_long_sums_are_accurate_in_any_order(monkeypatch, redone, device):
    """Each product is summed in order, which is the worst that a library or a tensor core could do."""
    import quick_triton

    def in_order(left, right, addend=0, input_precision=None):
        terms = left.values.astype("f4")[:, :, None] * right.values.astype("f4")
        return quick_triton.Block(terms.sum(1, dtype="f4")) + addend

    monkeypatch.setattr(quick_triton.LANGUAGE, "dot", in_order)
    a, noise = torch.randn(2, 640, 130)
    ours, exact = (
        partial(fastmmd.mmd2, rows, backend=name) for rows, name in ((a, "triton"), (a.double(), "torch"))
    )
    b = a + 0.025 * noise
    assert (
        relative_error(value_and_gradients(ours, b)[1][0], value_and_gradients(exact, b.double())[1][0])
        <= 3e-5
    )
    assert redone == [False]


@pytest.mark.parametrize("ridge", [1e-6, 1e-2, 30])
@pytest.mark.parametrize("kind", ["diagonal", "dense", "singular"])
def test_the_solve_for_a_batch(kind, ridge, events, device):
    y = torch.stack([regimes.conditions(kind, 100, seed) for seed in range(2)])
    found = fastmmd.cmmd_weights(y.to(device), ridge=ridge, batch_dims=1, backend="triton")
    assert "triton:solve" in events
    assert (
        relative_error(found, torch.stack([reference.cmmd_weights(each, ridge=ridge) for each in y])) <= 1e-6
    )


def test_a_failed_solve_gives_nan_in_its_own_problem(device):
    y = torch.stack([torch.zeros(6), torch.arange(6.0), torch.full((6,), torch.nan)]).to(device)
    found = fastmmd.cmmd_weights(y, ridge=1e-300, batch_dims=1, backend="triton")
    assert found.isnan().flatten(1).all(1).tolist() == [True, False, True] and found[1].isfinite().all()


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("shape", [(9, 2), (40, 3, 7), (140, 21), (140, 200)], ids=str)
def test_shares_of_padded_rows_are_torchs(shape, unbiased, device):
    a, b = torch.randn(2, 2, *shape, device=device)
    b, weights = b[:, 2:], 1e30 * torch.rand(2, shape[0], device=device)
    a[0, 3], a[1, -1], weights[0, 3], weights[1, -1] = torch.nan, torch.inf, 0, 0

    def results(backend, **given):
        x, z = a.clone().requires_grad_(), b.clone().requires_grad_()
        how = {
            "kernel": Gaussian(shape[-1] ** 0.5),
            "unbiased": unbiased,
            "batch_dims": 1,
            "backend": backend,
        }
        value = fastmmd.mmd2(x, z, a_weights=weights, **given, **how)
        first = torch.autograd.grad(value.sum(), [x, z], retain_graph=True)
        (again,) = torch.autograd.grad(value.sum(), z, create_graph=True)
        return value, *first, *torch.autograd.grad(again.square().sum(), [x, z])

    for given in ({}, {"b_weights": torch.rand(shape[0] - 2, device=device, dtype=torch.float64)}):
        for ours, expected in zip(results("triton", **given), results("torch", **given), strict=True):
            assert relative_error(ours, expected) < 1e-4


@pytest.mark.parametrize("bad", [[1, -1, 1], [1, torch.nan, 1], [1, torch.inf, 1], [0, -1, 0]], ids=str)
def test_bad_weights_spoil_their_own_problem_alone(bad, device):
    a, b = torch.randn(2, 2, 3, 2, device=device)
    weights = torch.tensor([bad, [1.0, 2, 3]], device=device)
    values = fastmmd.mmd2(a, b, a_weights=weights, unbiased=bad[0] == 0, batch_dims=1, backend="triton")
    assert values.isnan().tolist() == [True, False]
