"""The C++ loops, in each build that this machine can run or emulate."""

import functools
import random
import signal
import threading
from functools import partial

import builds
import pytest
import torch
import truths

import fastmmd
from bench import inputs, regimes
from bench.regimes import relative_error, value_and_gradients
from fastmmd import reference
from fastmmd._engine.cpu import library
from fastmmd.kernels import Energy, Gaussian, Linear, Polynomial

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@pytest.fixture(params=builds.NAMES)
def calls(request, monkeypatch, events):
    """Selects a build, and records what the engine does."""
    monkeypatch.setattr(library, "loops", builds.load(request.param, monkeypatch))
    return events


def test_the_install_built_the_loops():
    """An install passes over a failed build, so nothing else would show one."""
    assert library.loops is not None or not builds.has_compiler(), library.why_missing


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("regime", regimes.REGIMES)
def test_drawn_sizes_in_each_regime(regime, seed, calls):
    pick = random.Random(f"{regime} {seed}")
    n, m = (pick.randint(2, (9, 70, 160, 900)[seed]) for _ in range(2))
    features = pick.randint(1, (1100, 1100, 200, 30)[seed])
    a, b, sigmas = regimes.make(regime, n, n if regime == "close" else m, features, seed)
    options = {"sigmas": sigmas, "unbiased": pick.random() < 0.5}
    value, gradients = value_and_gradients(partial(fastmmd.mmd2, **options), a, b)
    truth, true_gradients = truths.exact(reference.mmd2, a, b, **options)
    assert value.item() == pytest.approx(truth.item(), rel=3e-5, abs=3e-7)
    assert max(map(relative_error, gradients, true_gradients)) <= (1e-3 if regime == "close" else 1e-4)
    assert (
        fastmmd.rbf_gram(a, b, sigmas=sigmas) - reference.rbf_gram(a, b, sigmas=sigmas)
    ).abs().max() <= 1e-4


@pytest.mark.parametrize(
    ("loss", "count"),
    [
        (lambda a, b, y: fastmmd.mmd2(a, b, sigmas="ladder"), 1),
        (lambda a, b, y: fastmmd.mmd2(a, b, sigmas="median"), 1),
        (lambda a, b, y: fastmmd.hsic(a, b), 1),
        (lambda a, b, y: fastmmd.cmmd(a[:40], y[:40], b, draws=2), 1),
    ],
)
def test_a_whole_loss_is_one_native_call(loss, count, calls):
    a, b, _ = regimes.make("plain", 80, 80, 60)
    loss(a, b.requires_grad_(), regimes.conditions("dense", 80)).backward()
    assert calls.count("cpu") == count and "torch" not in calls


@pytest.mark.parametrize(
    ("regime", "rows", "turns"),
    [
        ("plain", 100, []),
        ("clusters", 100, ["anchors"]),
        ("close", 100, ["float64"]),
        ("plain", 3, ["lanes"]),
    ],
)
def test_the_loops_do_more_only_when_they_must(regime, rows, turns, calls):
    a, b, _ = regimes.make(regime, rows, rows, 100)
    fastmmd.mmd2(a, b.requires_grad_()).backward()
    assert calls == [*(f"cpu:{turn}" for turn in turns), "cpu"]


@pytest.mark.parametrize("draws", [1, 3])
@pytest.mark.parametrize("kind", ["diagonal", "linear mmd", "linear cmmd", "linear cka", "linear hsic"])
def test_shortcuts_are_taken_and_right(kind, draws, calls):
    x, x_gen, _ = regimes.make("offset", 70, 70 * (draws if kind == "linear cmmd" else 1), 21)
    y, linear = regimes.conditions("diagonal" if kind == "diagonal" else "dense", 70), {"kernel": Linear()}

    def loss(on, x, x_gen):
        if kind == "diagonal":
            return on.cmmd(x, y, x_gen)
        if on is reference:  # These losses ignore an offset, which would cost the dense formula its digits.
            x, x_gen = x - 1e4, x_gen - 1e4
        if kind == "linear mmd":
            return on.mmd2(x, x_gen, unbiased=draws > 1, **linear)
        if kind == "linear cmmd":
            return on.cmmd(x, y, x_gen, draws=draws, **linear)
        hsic = partial(on.hsic, y_kernel=Linear(), **linear)
        if kind == "linear hsic":
            return hsic(x, x_gen)
        return (
            on.cka(x, x_gen) if on is fastmmd else hsic(x, x_gen) / (hsic(x, x) * hsic(x_gen, x_gen)).sqrt()
        )

    value, gradients = value_and_gradients(partial(loss, fastmmd), x, x_gen)
    truth, true_gradients = value_and_gradients(partial(loss, reference), x.double(), x_gen.double())
    assert max(map(relative_error, (value, *gradients), (truth, *true_gradients))) <= 1e-5
    assert calls[-2] == "cpu:shortcut"


@pytest.mark.parametrize("regime", ["plain", "clusters", "duplicates"])
@pytest.mark.parametrize("features", [2, 70])
def test_dependence_with_median_bandwidths_over_several_patches(regime, features, calls):
    x, y, _ = regimes.make(regime, 531, 531, features)
    kernel, y_kernel = (Gaussian(torch.pdist(rows.double()).quantile(0.5).item()) for rows in (x, y))
    value, gradients = value_and_gradients(fastmmd.hsic, x, y)
    truth, true_gradients = truths.exact(reference.hsic, x, y, kernel=kernel, y_kernel=y_kernel)
    assert max(map(relative_error, (value, *gradients), (truth, *true_gradients))) <= 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_products_of_any_size_and_strides(dtype, calls):
    options, pick = fastmmd._engine.task.Options(), random.Random(0)
    for _ in range(12):
        rows, depth, columns = (pick.choice([1, 5, 33, 300]) for _ in range(3))
        left, right = (
            torch.randn(2, *shape, dtype=dtype)
            if pick.random() < 0.5
            else torch.randn(2, *shape[::-1], dtype=dtype).mT
            for shape in ((rows, depth), (depth, columns))
        )
        product = fastmmd._engine.ops.multiply(left, right, options)
        torch.testing.assert_close(product, (left.double() @ right.double()).to(dtype), rtol=1e-5, atol=1e-4)


def test_exponentials_over_their_whole_range(calls):
    b = torch.linspace(0, 15, 700)
    gram = fastmmd.rbf_gram(b / 1e3, b, sigmas=1)
    torch.testing.assert_close(gram.double(), reference.rbf_gram(b / 1e3, b, sigmas=1), rtol=2e-5, atol=1e-30)


@pytest.mark.parametrize("same", [False, True])
@pytest.mark.parametrize(("rows", "features"), [(1, 9), (37, 3), (67, 21), (530, 130)])
def test_distances_are_accurate_relative_to_themselves(rows, features, same, calls):
    a = torch.randn(rows + 20, features)
    a[-5:] = a[:5] + 1e-3
    b, kernel = None if same else a[20:], Energy(2)
    found = fastmmd.gram(a, b, kernel=kernel).double()
    torch.testing.assert_close(found, reference.gram(a, b, kernel=kernel), rtol=2e-5, atol=0)
    assert not same or torch.equal(found, found.T)


def test_float64_keeps_its_digits(calls):
    a, b = torch.randn(2, 37, 19, dtype=torch.float64)
    value, gradients = value_and_gradients(fastmmd.mmd2, a, b)
    truth, true_gradients = value_and_gradients(reference.mmd2, a, b)
    assert max(map(relative_error, (value, *gradients), (truth, *true_gradients))) <= 1e-13


@pytest.mark.parametrize("rows", [1, 3, 31, 64, 77, 150])
def test_weights_and_their_gradient(rows, calls):
    y, upstream = torch.randn(3, rows, 5, dtype=torch.float64), torch.randn(rows, rows)
    expected = torch.stack([reference.cmmd_weights(system) for system in y])
    assert relative_error(fastmmd.cmmd_weights(y, batch_dims=1), expected) <= 1e-10
    assert "torch" not in calls
    found, true = (
        value_and_gradients(lambda y, weights=weights: weights(y) * upstream, y[0])[1][0]
        for weights in (fastmmd.cmmd_weights, reference.cmmd_weights)
    )
    torch.testing.assert_close(found, true)


@pytest.mark.parametrize("rows", [64, 500])
def test_a_saturated_kernel_gives_exact_zeros(rows, calls):
    a, b = 100 * torch.randn(2, rows, 20_000 // rows)
    value, gradients = value_and_gradients(partial(fastmmd.mmd2, sigmas=1, unbiased=True), a, b)
    assert not any(result.any() for result in (value, *gradients, fastmmd.rbf_gram(a, b, sigmas=1)))


def test_the_number_of_threads_changes_no_bit(calls):
    a, b, _ = regimes.make("plain", 67, 67, 1300)
    y = torch.randn(5, 67, 3)

    def results(threads):
        torch.set_num_threads(threads)
        value, gradients = value_and_gradients(lambda x, x_gen: fastmmd.cmmd(x, y[0], x_gen), a, b)
        return (
            value,
            *gradients,
            fastmmd.rbf_gram(a),
            fastmmd.hsic(a, b),
            fastmmd.mmd2(a.view(-1, 100), b.view(-1, 100), kernel=Polynomial()),
            fastmmd.cmmd_weights(y, batch_dims=1),
        )

    try:
        assert all(map(torch.equal, results(1), results(3)))
    finally:
        torch.set_num_threads(1)


@pytest.mark.skipif(library.loops is None, reason="the C++ loops were not built")
def test_ctrl_c_stops_a_long_call():
    """The call would take hours. The handler is set here, as a background job starts with SIGINT ignored."""
    rows, before = torch.randn(3_000_000, 2), signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            fastmmd.mmd2(rows, rows)
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_lazily_negated_view_is_read_with_its_sign(backend, device):
    a = torch.complex(*torch.randn(2, 1, 1, device=device)).conj().imag
    assert a.is_neg() and a.is_contiguous()
    assert fastmmd.mmd2(a, a.clone(), backend=backend).item() == pytest.approx(0, abs=3e-7)


@pytest.mark.parametrize("features", [(600, 1), (1, 600)])
def test_dependence_between_clustered_long_rows_and_short_ones(features):
    x, y = (inputs.two_sets("clustered", 297, count, seed=0)[0] for count in features)
    loss = functools.partial(fastmmd.cka, kernel=fastmmd.kernels.Energy())
    got, expected = (
        regimes.value_and_gradients(loss, x.to(dtype), y.to(dtype))[1]
        for dtype in (torch.float32, torch.float64)
    )
    assert max(map(regimes.relative_error, got, expected)) <= 1e-4
