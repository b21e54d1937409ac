"""Which Triton kernels run, and what can be counted of them without a card."""

import json
from functools import partial

import processes
import pytest
import torch

import fastmmd
from bench import accuracy, regimes
from fastmmd.backends import dispatch

pytest.importorskip("triton")

from bench.kernels import pair_sum
from bench.stand_in import SHARED_MEMORY, Workspace, recorded_launches
from fastmmd.backends.triton import halves, launch, table

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def ran(launches):
    return [call.entry for call in launches]


@pytest.mark.parametrize(
    ("op", "rows", "features", "expected"),
    [
        ("mmd2", 40, 400, {"distances", "terms", "finish"}),
        ("mmd2", 9, 5, {"distances float64", "terms", "finish float64"}),
        ("mmd2", 260, 21, {"step", "redo"}),
        ("mmd2", 260, 3, {"direct", "redo"}),
        ("rbf_gram", 40, 400, {"step", "distances", "terms", "finish"}),
    ],
)
def test_each_shape_reaches_its_kernels(op, rows, features, expected, launches, device):
    a, b = torch.randn(2, rows, features, device=device, requires_grad=True)
    getattr(fastmmd, op)(a, b[2:], backend="triton").sum().backward()
    assert set(ran(launches)) == expected


@pytest.mark.parametrize(("kind", "expected"), [("binary", False), ("collapsed", False), ("repeated", True)])
def test_sums_are_redone_only_if_rows_repeat_and_the_value_cancels(kind, expected, monkeypatch, device):
    marks = []
    monkeypatch.setattr(
        "fastmmd.backends.triton.redo.redo", lambda *given: marks.append(given[-1].item()) or given[-2]
    )
    a, b = (torch.rand(2, 257, 40, device=device) < 0.5).float()
    if kind != "binary":
        b = b[:1].expand_as(b)
    fastmmd.mmd2(b + 1e-3 if kind == "repeated" else a, b, backend="triton")
    assert marks == [expected]


def test_the_permutation_test_reaches_its_kernels(launches, device):
    fastmmd.mmd_test(*torch.randn(2, 20, 12, device=device), sigmas=3, permutations=9, backend="triton")
    assert "direct float64" in ran(launches)


def test_the_solve_reaches_its_kernels_forward_and_backward(launches, device):
    y = torch.randn(3, 10, 2, device=device)
    fastmmd.cmmd_weights(y, batch_dims=1, backend="triton")
    assert ran(launches) == ["direct float64", "factor", "substitute", "substitute"]
    weights = fastmmd.cmmd_weights(y[0].requires_grad_(), backend="triton")
    launches.clear()
    weights.sum().backward()
    assert ran(launches).count("substitute") == 2
    launches.clear()
    fastmmd.cmmd_weights(torch.randn(65, 2, device=device), backend="triton")
    assert ran(launches) == ["direct float64"]


def test_cached_cmmd_with_its_gradient_takes_four_launches():
    x, x_gen = torch.randn(2, 64, 3072).unbind()
    weights, upstream = torch.randn(64, 64), torch.full((), 2.0)

    def call():
        value = fastmmd.cmmd(x, None, x_gen.requires_grad_(), weights=weights, backend="triton")
        torch.autograd.grad(value, x_gen, upstream, retain_graph=True)

    with recorded_launches(90, build=False) as launches:
        call()
        launches.clear()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            call()
    free = ("empty", "detach", "aten::to")  # no kernel behind them
    ops = [
        e.name
        for e in profile.events()
        if e.name.startswith("aten::") and not any(word in e.name for word in free)
    ]
    assert ran(launches) + ops == ["distances", "terms", "finish", "aten::mul"]


@pytest.mark.parametrize("card", [89, 90])
@pytest.mark.parametrize("features", [3, 64, 768, 3072])
def test_the_workspace_is_bounded_and_no_value_is_read(features, card):
    """The tensors have no data, so reading one would raise."""
    with recorded_launches(card, build=False) as launches, Workspace() as workspace:
        pair_sum(16_384, features)
    assert 0 < workspace.peak - 3 * 16_384 * features * 4 <= 256e6
    assert len(launches) <= 400  # Smaller tiles would leave the card waiting for the host.


@pytest.mark.parametrize("shape", [(70, 37, 18), (40, 70, 3), (19, 17, 40)], ids=str)
@pytest.mark.parametrize("regime", ["pixels", "close"])
def test_the_cards_tiles_over_several_panels(regime, shape, monkeypatch, poisoned_memory, device):
    monkeypatch.setattr(launch, "INTERPRETER", table.CARDS | {"redo": table.Tiles(32, 32, 16)})
    monkeypatch.setattr(dispatch, "route", dispatch.route.__wrapped__)
    a, b, sigmas = regimes.make(regime, *shape)
    a, b = (rows.to(device).requires_grad_() for rows in (a, b))
    with accuracy.tiled_beyond(40, device, "triton", side=48):
        ours = fastmmd.mmd2(a, b, sigmas=sigmas[-2:], backend="triton")
    exact = fastmmd.reference.mmd2(a, b, sigmas=sigmas[-2:])
    assert ours.item() == pytest.approx(exact.item(), rel=3e-5, abs=3e-7)
    assert (
        max(map(regimes.relative_error, *(torch.autograd.grad(value, (a, b)) for value in (ours, exact))))
        <= 1e-4
    )


def test_the_cards_tiles_for_the_solve(monkeypatch, poisoned_memory, device):
    monkeypatch.setattr(launch, "INTERPRETER", table.CARDS)
    monkeypatch.setattr(dispatch, "route", dispatch.route.__wrapped__)
    y = torch.randn(7, 2, device=device)
    assert (
        regimes.relative_error(fastmmd.cmmd_weights(y, backend="triton"), fastmmd.reference.cmmd_weights(y))
        < 1e-6
    )


@pytest.mark.parametrize("kernel", [fastmmd.kernels.Energy(), fastmmd.kernels.Polynomial()], ids=str)
def test_panels_that_are_made_anew_give_the_same_bits(kernel, monkeypatch, device):
    a, b = (rows.to(device) for rows in regimes.make("clusters", 70, 60, 256)[:2])

    def result():
        with accuracy.tiled_beyond(0, device, "triton", side=48, halves=True):
            value, gradients = regimes.value_and_gradients(
                partial(fastmmd.mmd2, kernel=kernel, backend="triton"), a, b
            )
        return value, *gradients

    kept = result()
    monkeypatch.setattr("fastmmd.backends.tiled.KEPT_ELEMENTS", 0)
    assert all(map(torch.equal, kept, result()))


def tensor_core_product(left, right):
    """Exact products, added 16 at a time to a float32 sum that is rounded toward zero."""
    total = left.new_zeros(*left.shape[:2], right.shape[2], dtype=torch.float64)
    for first, second in zip(left.double().split(16, 2), right.double().split(16, 1), strict=True):
        total = (torch.baddbmm(total, first, second).view(torch.int64) & -(1 << 29)).view(torch.float64)
    return total.float()


@pytest.mark.parametrize(
    ("regime", "features"), [*((r, 261) for r in regimes.REGIMES if r != "one-feature"), ("plain", 4096)]
)
def test_half_precision_products_with_a_tensor_cores_rounding(regime, features, monkeypatch, routes, device):
    if device == "cpu":
        monkeypatch.setattr(halves, "multiply", tensor_core_product)
    with accuracy.tiled_beyond(0, device, "triton", halves=True):
        found = accuracy.errors(regime, (48, 40, features), "triton", device)
    assert "triton-halves" in routes
    assert max(found["mmd2"], found["cmmd"]) <= 1 and found["rke"] <= 1e-5 and found["gram"] <= 1e-4
    assert max(found["mmd2 gradient"], found["cmmd gradient"]) <= (1e-3 if regime == "close" else 1e-4)


def test_cpu_tensors_need_the_interpreter(monkeypatch, steer):
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(dispatch, "route", dispatch.route.__wrapped__)
    steer(kind="cpu")
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        fastmmd.mmd2([0.0], [1.0], backend="triton")


# All cards share a table, so between them it is compiled with and without divisibility hints.
@pytest.mark.parametrize(("cards", "sizes"), [((75, 90), "aligned"), ((89, 120), "odd"), ((86,), "aligned")])
def test_every_kernel_compiles_for(cards, sizes):
    arguments = ("-m", "bench.kernels", *cards, "--sizes", sizes, "--variants", 86, "--json")
    found = json.loads(processes.python(*arguments, TRITON_INTERPRET="0")[0])
    assert found["recompilations"] == 0
    assert {row["entry"] for row in found["kernels"]} == set(table.CARDS)
    for row in found["kernels"]:
        assert row["shared"] <= SHARED_MEMORY[row["card"]], row
        assert row["spilled"] == 0 and row["tensor_core_instructions"] == 0, row
        if row["entry"] in ("distances", "finish", "step", "direct"):
            assert row["float32_loops"] > 0 and row["float64_in_them"] == 0, row
