"""What must hold of every call, whatever came before it and whatever the global settings are."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastmmd
from bench.regimes import relative_error, value_and_gradients
from fastmmd import reference
from fastmmd._engine import plans
from fastmmd.kernels import Linear


@pytest.mark.parametrize("rows", [32, 17])
def test_the_first_call_of_a_shape_is_like_the_next(rows, backend, device):
    network, (z, real) = torch.nn.Linear(8, 8, device=device), torch.randn(2, rows, 8, device=device)
    checkpoint(lambda z: fastmmd.mmd2(network(z), real, backend=backend), z, use_reentrant=False).backward()
    (expected,) = torch.autograd.grad(reference.mmd2(network(z), real), network.weight)
    assert relative_error(network.weight.grad, expected) <= 1e-4


def test_annealed_bandwidths_and_ridges_make_no_new_plan(backend, device):
    (a, b), y = torch.randn(2, 9, 5, device=device), torch.randn(9, 2, device=device)
    for step in range(6):
        options = {"sigmas": (1 + step, 3), "y_sigmas": 1 + step / 3, "ridge": 0.1 + step}
        value = fastmmd.cmmd(a, y, b, backend=backend, **options)
        assert value.item() == pytest.approx(reference.cmmd(a, y, b, **options).item(), rel=1e-5)
        if step == 0:
            first = dict(plans._plans)
    assert plans._plans == first


def test_changing_sizes_keep_a_bounded_number_of_plans(monkeypatch):
    monkeypatch.setattr(plans, "MOST_PLANS", 5)
    a, b = torch.randn(2, 30, 5)
    for rows in [*range(1, 30)] * 2:
        assert fastmmd.mmd2(a, b[:rows]).item() == pytest.approx(reference.mmd2(a, b[:rows]).item(), rel=1e-5)
        assert len(plans._plans) <= 5


def test_a_plan_knows_whether_its_rows_are_aligned(backend, device):
    numbers = torch.randn(1 + 2 * 130 * 12, device=device)
    for rows in numbers[:-1], numbers[1:]:
        a, b = rows.view(2, 130, 12)
        assert fastmmd.mmd2(a, b, backend=backend).item() == pytest.approx(
            reference.mmd2(a, b).item(), rel=3e-5
        )
    assert len(plans._plans) == 2


def test_an_annealed_bandwidth_does_not_recompile():
    torch.compiler.reset()
    a, b = torch.randn(2, 9, 5)
    loss = torch.compile(lambda sigma: fastmmd.mmd2(a, b, sigmas=sigma), fullgraph=True, backend="aot_eager")
    for sigma in (1.0, 1.1):  # The second value makes it symbolic.
        loss(sigma)
    with torch.compiler.set_stance("fail_on_recompile"):
        for step in range(12):
            torch.testing.assert_close(loss(1.2 + step / 7), fastmmd.mmd2(a, b, sigmas=1.2 + step / 7))


RESULTS = {
    "mmd2": lambda on, a, b: on.mmd2(a, b),
    "cmmd": lambda on, a, b: on.cmmd(a, a[:, :2], b),
    "gram": lambda on, a, b: on.rbf_gram(a),
    "weights": lambda on, a, b: on.cmmd_weights(a),
    "hsic": lambda on, a, b: on.hsic(a, b, kernel=Linear(), y_kernel=Linear()),
    "rke": lambda on, a, b: on.rke(a, sigma=2.0),
    "vendi": lambda on, a, b: on.vendi(a, sigma=2.0),
    "mode_count": lambda on, a, b: (
        on.mode_count(a, sigma=2.0) if on is fastmmd else on.rke(a, sigma=2.0).exp() * 1
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", RESULTS)
def test_a_result_may_be_edited_in_place(name, dtype):
    def edited(on, a, b):
        result = RESULTS[name](on, a, b) if on is fastmmd else RESULTS[name](on, a, b).clone()
        result *= 3
        return (result.fill_diagonal_(0) if result.ndim else result) + 0 * b.sum()

    inputs = torch.randn(2, 9, 4, dtype=dtype)
    ours, exact = (value_and_gradients(partial(edited, on), *inputs)[1][0] for on in (fastmmd, reference))
    assert relative_error(ours, exact) <= 1e-4


@pytest.fixture
def coarse_products():
    settings = [torch.backends.mkldnn.matmul, torch.backends.cuda.matmul]
    before = [setting.fp32_precision for setting in settings]
    for setting, precision in zip(settings, ("bf16", "tf32"), strict=True):
        setting.fp32_precision = precision
    yield
    for setting, precision in zip(settings, before, strict=True):
        setting.fp32_precision = precision


def test_no_global_setting_coarsens_a_product(backend, device, request):
    x, y, z = torch.randn(3, 150, 64, device=device)
    y = y + x / 4

    def results():
        gradients = [
            *value_and_gradients(partial(fastmmd.cka, backend=backend), x, y)[1],
            *value_and_gradients(partial(fastmmd.kernel_matmul, v=z, kernel=Linear(), backend=backend), x, y)[
                1
            ],
            *value_and_gradients(
                partial(fastmmd.mmd2, backend=backend), torch.cat([x, y, z], 1), torch.cat([y, z, y], 1)
            )[1],
        ]
        statistic = fastmmd.cmmd_test(x, z[:, :2], y, permutations=9, backend=backend).statistic
        return *gradients, torch.tensor(statistic)

    expected = results()
    request.getfixturevalue("coarse_products")
    with torch.autocast(device):
        assert max(map(relative_error, results(), expected)) <= 1e-5


def test_threads_get_the_same_bits_while_plans_come_and_go(monkeypatch):
    monkeypatch.setattr(plans, "MOST_PLANS", 3)
    problems = [torch.randn(2, 150 + index % 7, 20) for index in range(60)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda sets: fastmmd.mmd2(*sets), problems))
    assert results == [fastmmd.mmd2(*sets) for sets in problems]
