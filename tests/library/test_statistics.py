"""Estimates, the witness, dependence, and the tests built on them."""

import itertools
import math
from functools import partial

import pytest
import torch

import fastmmd
from bench.regimes import relative_error, value_and_gradients
from fastmmd import reference
from fastmmd._drift.splits import Splits
from fastmmd._engine import dependence, resampling
from fastmmd._losses.bandwidths import bind
from fastmmd.kernels import Energy, Gaussian, Laplace, Linear, Polynomial


def test_kid_is_that_of_torchmetrics_and_torch_fidelity(backend, device):
    a, b = torch.rand(2, 150, 40, dtype=torch.float64) * torch.tensor([1, 1.1])[:, None, None]
    found = fastmmd.kid(a.float().to(device), b.float().to(device), backend=backend)
    assert found.value == pytest.approx(
        pytest.importorskip("torchmetrics.image.kid").poly_mmd(a, b).item(), rel=3e-5
    )
    theirs = pytest.importorskip("torch_fidelity.metric_kid").kid_features_to_metric(
        a, b, kid_subsets=1, kid_subset_size=150, verbose=False
    )
    assert found.value == pytest.approx(theirs["kernel_inception_distance_mean"], rel=3e-5)
    assert fastmmd.kid([0.0, 1.0], [2.0, 4.0]).value == pytest.approx(653)


@pytest.mark.parametrize(("shift", "pairs"), [(0.5, None), (0.0, None), (0.5, 3000)])
def test_the_interval_covers_the_truth(shift, pairs):
    """For unit Gaussians in two dimensions, MMD² at σ = 1 has a closed form."""
    truth = 2 / 3 * (1 - math.exp(-2 * shift**2 / 6))
    found = [
        fastmmd.mmd_estimate(
            torch.randn(120, 2), torch.randn(90, 2) + shift, sigmas=1, pairs=pairs, seed=seed
        )
        for seed in range(200)
    ]
    assert (
        0.89
        <= sum(abs(value - truth) <= 1.96 * error for value, error in found) / 200
        <= (0.99 if shift else 1)
    )


def test_a_budget_caps_the_work_of_an_estimate_and_of_a_test():
    a, b = torch.randn(200_000, 2), torch.randn(150_000, 2) + 0.1
    value, error = fastmmd.mmd_estimate(a, b, sigmas=1, pairs=10_000_000)
    assert abs(value - 2 / 3 * (1 - math.exp(-0.02 / 6))) < 3 * error < 1.5e-3
    assert fastmmd.mmd_test(a, b, sigmas=1, pairs=10_000_000, permutations=99, seed=0).pvalue == 0.01


def test_the_witness_is_high_where_a_has_more_rows(backend, device):
    found = fastmmd.witness(
        *(torch.tensor(rows, device=device) for rows in ([0.0, 0], [0.0, 9], [0.0, 9, 50])),
        sigmas=1,
        backend=backend,
    )
    assert found.tolist() == pytest.approx([0.5, -0.5, 0], abs=1e-6)


@pytest.mark.parametrize("features", [2, 40])
@pytest.mark.parametrize("gradient", [False, True])
def test_the_witness_at_a_sets_own_rows_counts_their_self_pairs(features, gradient):
    a, b = torch.randn(1101, features, requires_grad=gradient), torch.randn(333, features) + 0.3
    means = [reference.rbf_gram(a, rows, sigmas=5).mean(1) for rows in (a, b)]
    found = fastmmd.witness(a, b, a, sigmas=5)
    assert found.requires_grad == gradient
    torch.testing.assert_close(found, (means[0] - means[1]).float(), rtol=0, atol=1e-6)


def test_hsic_and_cka_are_those_of_scikit_learn():
    pairwise, preprocessing = (
        pytest.importorskip(f"sklearn.{name}") for name in ("metrics.pairwise", "preprocessing")
    )
    x = torch.randn(300, 5, dtype=torch.float64)
    y = x[:, :3].sin() + torch.randn(300, 3)
    for kernel, gram in (
        (Gaussian(2), partial(pairwise.rbf_kernel, gamma=1 / 8)),
        (Linear(), pairwise.linear_kernel),
    ):
        first, second = (preprocessing.KernelCenterer().fit_transform(gram(rows.numpy())) for rows in (x, y))
        assert fastmmd.hsic(x, y, kernel=kernel, y_kernel=kernel).item() == pytest.approx(
            (first * second).mean()
        )
        assert fastmmd.cka(x, y, kernel=kernel).item() == pytest.approx(
            (first * second).sum() / ((first**2).sum() * (second**2).sum()) ** 0.5
        )


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("kernel", [Laplace(3), Energy(), Polynomial(), Linear()], ids=str)
def test_hsic_and_its_gradient_over_several_tiles(kernel, unbiased, backend, device, monkeypatch):
    monkeypatch.setattr(dependence, "tile_side", lambda rows: 150)
    x = torch.randn(290, 9) + 5
    y = x[:, :4].square() + torch.randn(290, 4)
    options = {"kernel": kernel, "y_kernel": kernel, "unbiased": unbiased}
    value, gradients = value_and_gradients(
        partial(fastmmd.hsic, **options, backend=backend), x.to(device), y.to(device)
    )
    truth, true_gradients = value_and_gradients(partial(reference.hsic, **options), x.double(), y.double())
    assert max(map(relative_error, (value, *gradients), (truth, *true_gradients))) <= 1e-4


def test_hsic_is_a_loss_like_the_others():
    x, y = torch.randn(2, 3, 9, 2, dtype=torch.float64)
    torch.testing.assert_close(torch.func.vmap(fastmmd.hsic)(x, y), fastmmd.hsic(x, y, batch_dims=1))
    assert torch.autograd.gradgradcheck(
        partial(fastmmd.cka, sigmas=1.0), [x[0].requires_grad_(), y[0].requires_grad_()], fast_mode=True
    )
    torch.compiler.reset()
    for loss in (fastmmd.hsic, fastmmd.cka):
        torch.testing.assert_close(
            torch.compile(loss, fullgraph=True, backend="aot_eager")(x[1], y[1]), loss(x[1], y[1])
        )


@pytest.mark.parametrize("n", [10, 13])
def test_each_shift_gets_its_hsic(n, backend, device, monkeypatch):
    monkeypatch.setattr(resampling, "BAND", 4)
    (x, y), options = torch.randn(2, n, 2, device=device), fastmmd._engine.task.Options(backend, "float32")
    sides = [resampling.CentredGram(bind(Gaussian(1), [z[None]], options), z[None], options) for z in (x, y)]
    found = resampling.shifted_inner_products(sides[0], torch.arange(n), sides[1], torch.arange(n)) / n**2
    torch.testing.assert_close(
        found,
        torch.stack(
            [reference.hsic(x, y.roll(-s, 0), kernel=Gaussian(1), y_kernel=Gaussian(1)) for s in range(n)]
        ),
    )


def flags(rows, share=0.1):
    return (torch.rand(rows) < share).float()


NULLS = {
    "independence": lambda **o: fastmmd.hsic_test(torch.randn(25, 2), torch.randn(25), **o),
    "independent flags": lambda **o: fastmmd.hsic_test(flags(60), flags(60), **o),
    "conditional": lambda **o: fastmmd.cmmd_test(
        (y := torch.randn(30)) + torch.randn(30), y, y + torch.randn(30), **o
    ),
    "classes": lambda **o: fastmmd.cmmd_test(
        (y := torch.randint(3, (30,))) + flags(30), y, y + flags(30), **o
    ),
    "rare flags": lambda **o: fastmmd.mmd_test(flags(300, 0.003), flags(300, 0.003), sigmas=1, **o),
    "blocks": lambda **o: fastmmd.mmd_test(torch.randn(90), torch.randn(70), pairs=3000, **o),
}


@pytest.mark.parametrize("name", NULLS)
def test_each_test_holds_its_level(name):
    """150 tests at level 0.1 reject 15 times on average, with a deviation of 3.7; fewer where splits tie."""
    rejections = sum(NULLS[name](permutations=39, seed=seed).pvalue <= 0.1 for seed in range(150))
    assert (0 if "flags" in name or name == "classes" else 5) <= rejections <= 25


def test_dependence_without_correlation_is_found(backend, device):
    x = torch.randn(100, device=device)
    found = fastmmd.hsic_test(
        x, x.square() + 0.3 * torch.randn_like(x), permutations=199, seed=0, backend=backend
    )
    assert found.pvalue == 0.005


def test_a_wrong_conditional_with_the_right_marginal_is_found(backend, device):
    y = torch.randn(150, device=device)
    x, x_gen = y + torch.randn_like(y), -y + torch.randn_like(y)
    assert fastmmd.cmmd_test(x, y, x_gen, permutations=199, seed=0, backend=backend).pvalue == 0.005
    assert fastmmd.mmd_test(x, x_gen, seed=0).pvalue > 0.05


@pytest.mark.parametrize(
    ("rows", "kernel"), list(itertools.product([200, 700], [None, Gaussian(1), Energy(), Linear()])), ids=str
)
def test_rounding_decides_no_tie(rows, kernel):
    a = torch.zeros(rows).index_fill(0, torch.tensor(7), 1)
    assert fastmmd.mmd_test(a, torch.zeros(rows), kernel=kernel, permutations=199, seed=0).pvalue == 1


def test_mostly_equal_rows_get_a_width_and_equal_rows_no_alarm():
    a, b = ((torch.arange(100) < count).float() for count in (5, 30))
    assert fastmmd.mmd_test(a, b, seed=0).pvalue <= 0.01 and fastmmd.median_sigma(a, b) == 1
    assert fastmmd.median_sigma(torch.zeros(9000).index_fill(0, torch.tensor(4), 3)) == 3
    same = torch.ones(9, 2)
    assert [
        test.pvalue
        for test in (
            fastmmd.mmd_test(same, same),
            fastmmd.hsic_test(same, a[:9]),
            fastmmd.cmmd_test(same, same, same),
        )
    ] == [1] * 3


def test_many_permutations_go_in_chunks(monkeypatch):
    counts, draw = [], Splits.draw
    monkeypatch.setattr(Splits, "draw", lambda *given: counts.append(given[1]) or draw(*given))
    assert fastmmd.mmd_test(torch.randn(20), torch.randn(20) + 9, permutations=19_999).pvalue == 1 / 20_000
    assert sum(counts) == 20_000 and max(counts) <= 8192
