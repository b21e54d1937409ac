"""Which Triton kernels run, and whether each fits each card."""

import json
import warnings
from itertools import product

import processes
import pytest
import torch

import fastmmd
from bench import accuracy
from fastmmd import _dispatch

pytest.importorskip("triton")

from bench.kernels import SHARED_MEMORY, every_launch
from fastmmd.backends.triton import launch, many_rows, table

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FLOAT64_GUARDS = ("find_repeats direct", "strip_sums float64", "direct_gradient float64")


def ran(launches):
    return [f"{call.config.kernel} {call.config.variant}" for call in launches]


@pytest.mark.parametrize(
    ("op", "rows", "features", "expected"),
    [
        ("mmd2", 9, 70, {"partial_distances direct", "pair_terms direct", "pooled_gradient direct"}),
        ("mmd2", 9, 5, {"partial_distances float64", "pair_terms float64", "pooled_gradient float64"}),
        ("mmd2", 257, 21, {"tile_sums dot", "panel_gradient dot", *FLOAT64_GUARDS}),
        ("mmd2", 257, 3, {"tile_sums direct", "direct_gradient direct", *FLOAT64_GUARDS}),
        (
            "rbf_gram",
            9,
            70,
            {"gram dot", "partial_distances direct", "pair_terms direct", "pooled_gradient direct"},
        ),
    ],
)
def test_each_shape_reaches_its_kernels(op, rows, features, expected, launches, device):
    a, b = torch.randn(2, rows, features, device=device, requires_grad=True)
    getattr(fastmmd, op)(a, b[2:], backend="triton").sum().backward()
    assert set(ran(launches)) == expected


@pytest.mark.parametrize(("kind", "expected"), [("binary", 0), ("collapsed", 0), ("repeated", 1)])
def test_sums_are_redone_only_if_rows_repeat_and_the_value_cancels(kind, expected, launches, device):
    a, b = (torch.rand(2, 257, 40, device=device) < 0.5).float()
    if kind != "binary":
        b = b[:1].expand_as(b)
    fastmmd.mmd2(b + 1e-3 if kind == "repeated" else a, b, backend="triton")
    (probe,) = (call for call in launches if call.config.kernel == "find_repeats")
    assert probe.arguments[probe.kernel.arg_names.index("found_ptr")].item() == expected


def test_the_permutation_test_reaches_its_kernels(launches, device):
    fastmmd.mmd_test(*torch.randn(2, 20, 12, device=device), sigmas=3, permutations=9, backend="triton")
    assert "kernel_matmul dot" in ran(launches)


def test_the_solve_reaches_its_kernels_forward_and_backward(launches, device):
    y = torch.randn(3, 10, 2, device=device)
    fastmmd.cmmd_weights(y, batch_dims=1, backend="triton")
    assert ran(launches) == ["ridge_solve float64"]
    weights = fastmmd.cmmd_weights(y[0].requires_grad_(), backend="triton")
    launches.clear()
    weights.sum().backward()
    assert ran(launches).count("ridge_solve float64") == 2
    launches.clear()
    fastmmd.cmmd_weights(torch.randn(65, 2, device=device), backend="triton")
    assert ran(launches) == ["gram float64"]


def test_cached_cmmd_takes_three_launches_and_four_for_both_gradients(launches, device):
    x, x_gen = torch.randn(2, 64, 3072, device=device).unbind()
    weights = fastmmd.cmmd_weights(torch.randn(64, 3, device=device), backend="torch")
    value = fastmmd.cmmd(x.requires_grad_(), None, x_gen.requires_grad_(), weights=weights, backend="triton")
    value.backward()
    assert ran(launches) == ["partial_distances direct", "pair_terms direct", *["pooled_gradient direct"] * 2]
    torch.testing.assert_close(
        value, fastmmd.cmmd(x, None, x_gen, weights=weights, backend="torch"), rtol=3e-5, atol=0
    )
    launches.clear()
    fastmmd.cmmd(x[:8].detach(), None, x_gen[:8], weights=weights[:8, :8], backend="triton").backward()
    assert len(launches) == 3


@pytest.mark.parametrize(
    ("capability", "shape"), [(75, (70, 37, 18)), (90, (140, 70, 35)), (90, (40, 20, 3))]
)
def test_the_cards_tiles_over_several_panels(capability, shape, monkeypatch, poisoned_memory, device):
    monkeypatch.setattr(launch, "table_for", lambda _: table.table_for(capability))
    monkeypatch.setattr(many_rows, "PANEL_PAIRS", 1)
    monkeypatch.setattr("fastmmd.backends.triton.few_rows.MOST_ROWS", 0)
    a, b = (torch.randn(rows, shape[2], device=device, requires_grad=True) for rows in shape[:2])
    ours, exact = fastmmd.mmd2(a, b, sigmas=4, backend="triton"), fastmmd.reference.mmd2(a, b, sigmas=4)
    assert ours.item() == pytest.approx(exact.item(), rel=3e-5, abs=3e-7)
    assert (
        max(
            map(
                accuracy.relative_error, torch.autograd.grad(ours, (a, b)), torch.autograd.grad(exact, (a, b))
            )
        )
        <= 1e-4
    )


def test_the_cards_tiles_for_few_rows(monkeypatch, poisoned_memory, device):
    monkeypatch.setattr(launch, "table_for", lambda _: table.table_for(90))
    found = accuracy.errors("plain", (19, 17, 40), "triton", device)
    assert max(found["mmd2"], found["cmmd"]) <= 1
    assert max(found["gram"], found["mmd2 gradient"], found["cmmd gradient"]) <= 1e-4


def test_auto_warns_once_and_falls_back_but_a_named_backend_raises(monkeypatch, device):
    def broken(*call):
        raise RuntimeError("ptxas failed")

    monkeypatch.setattr(launch, "run", broken)
    monkeypatch.setattr(_dispatch, "_prefers_triton", lambda device: True)
    monkeypatch.setattr(_dispatch, "_unusable_devices", set())
    a, b = torch.tensor([[0.0, 1.0], [2.0, 4.0]], device=device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        values = [fastmmd.mmd2(a, b, sigmas=1).item() for _ in range(2)]
    assert values == pytest.approx([0.994278] * 2, abs=1e-6)
    assert sum("ptxas failed" in str(warning.message) for warning in caught) == 1
    with pytest.raises(RuntimeError, match="ptxas failed"):
        fastmmd.mmd2(a, b, backend="triton")


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.setattr("fastmmd.backends.triton.INTERPRETED", False)
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        fastmmd.mmd2([0.0], [1.0], backend="triton")


def test_launchers_read_no_value_and_cover_the_table():
    """`every_launch` runs them on meta tensors, where reading a value raises."""
    assert {call.config[:2] for call in every_launch(90)} == set(table.COMMON)


# sm_86 and sm_89 share a table, so between them it is compiled with and without divisibility hints.
@pytest.mark.parametrize(
    ("capability", "sizes"),
    [(75, "aligned"), (86, "aligned"), (89, "odd"), *product((90, 120), ("aligned", "odd"))],
)
def test_every_kernel_compiles_for(capability, sizes):
    rows = json.loads(
        processes.python("-m", "bench.kernels", capability, "--sizes", sizes, "--json", TRITON_INTERPRET="0")[
            0
        ]
    )
    assert {(row["kernel"], row["variant"]) for row in rows} == set(table.table_for(capability))
    for row in rows:
        print(
            "{kernel} {variant}: {registers} registers, {spilled} B spilled, {shared} B shared".format(**row)
        )
        assert row["shared"] <= SHARED_MEMORY[capability], row
        assert row["spilled"] == 0 or row["input"] == "float64", row
        assert row["tensor_cores"] or row["variant"] != "dot" or capability < 80, row
