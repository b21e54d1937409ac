"""The C++ loops for batches of small problems, in each build."""

import random
from functools import partial

import builds
import pytest
import torch

import fastmmd
from bench import regimes
from fastmmd import kernels, reference
from fastmmd._engine.cpu import library

pytestmark = pytest.mark.usefixtures("poisoned_memory")
WIDE = kernels.Gaussian, kernels.Laplace, kernels.Matern, kernels.RationalQuadratic


@pytest.fixture(params=builds.NAMES)
def calls(request, monkeypatch, events):
    monkeypatch.setattr(library, "loops", builds.load(request.param, monkeypatch))
    return events


def drawn_batch(pick):
    """Each problem is in a regime of its own, so that some lanes of a group are done again in float64."""
    batch, n, m = pick.randint(5, 21), pick.choice([1, 2, 5, 9]), pick.choice([2, 3, 8, 13])
    features = pick.choice([1, 2, 3, 7, 13, 33, 100, 700])
    kinds = [kind for kind in regimes.REGIMES if kind not in ("one-feature", "close", "outlier")]
    made = [regimes.make(pick.choice(kinds), 16, 16, features, pick.randrange(1000)) for _ in range(batch)]
    return torch.stack([each[0][:n] for each in made]), torch.stack([each[1][:m] for each in made])


def assert_each_problem(loss, exact, a, b, sizes):
    values, gradients = regimes.value_and_gradients(loss, a, b)
    for index, size in enumerate(sizes):
        truth, true_gradients = regimes.value_and_gradients(
            partial(exact, index), a[index].double(), b[index].double()
        )
        assert abs(values[index] - truth) <= 3e-5 * abs(truth) + 3e-7 * size
        for found, expected in zip(gradients, true_gradients, strict=True):
            assert (found[index] - expected).norm() <= 1e-4 * expected.norm() + 1e-12 * size


def mean_sizes(a, b, kernel):
    if isinstance(kernel, WIDE):
        return [1] * len(a)
    return [max(1, reference.gram(rows, kernel=kernel).abs().mean()) for rows in torch.cat([a, b], 1)]


@pytest.mark.parametrize("seed", range(12))
def test_drawn_batches_of_mmd2(seed, calls):
    pick = random.Random(seed)
    a, b = drawn_batch(pick)
    sigmas = pick.choice([3.0, fastmmd.PAPER_SIGMAS, "ladder", "median", 1 + torch.rand(len(a), 1)])
    kernel = pick.choice([*(kind(sigmas) for kind in WIDE), kernels.Energy(), kernels.Polynomial()])
    weights = pick.choice([None, torch.rand(b.shape[:2])])
    unbiased = a.shape[1] > 1 and pick.random() < 0.5

    def exact(index, x, y):
        own = kernel
        if isinstance(kernel, WIDE) and isinstance(sigmas, str):
            distances = torch.pdist(torch.cat([x, y]).detach())
            median = distances.quantile(0.5) or distances[distances > 0].quantile(0.5)
            ladder = (distances.square().mean() * 2.0 ** torch.arange(-3, 2)).sqrt()
            own = type(kernel)(median if sigmas == "median" else ladder)
        elif isinstance(kernel, WIDE) and isinstance(sigmas, torch.Tensor):
            own = type(kernel)(sigmas[index])
        given = None if weights is None else weights[index]
        return reference.mmd2(x, y, kernel=own, unbiased=unbiased, b_weights=given)

    loss = partial(fastmmd.mmd2, kernel=kernel, unbiased=unbiased, b_weights=weights, batch_dims=1)
    assert_each_problem(loss, exact, a, b, mean_sizes(a, b, kernel))
    assert "cpu:lanes" in calls


@pytest.mark.parametrize("seed", range(6))
def test_drawn_batches_of_scores(seed, calls):
    pick = random.Random(seed)
    a, b = drawn_batch(pick)
    kernel = pick.choice([kernels.Energy(), kernels.Energy(0.5), kernels.Gaussian(3.0), kernels.Polynomial()])
    options = {"kernel": kernel, "fair": pick.random() < 0.5}

    def loss(x, draws):
        return fastmmd.kernel_score(x[:, 0], draws.transpose(0, 1).contiguous(), **options)

    a = a[:, :1]
    assert_each_problem(
        loss, lambda _, x, y: reference.kernel_score(x[0], y, **options), a, b, mean_sizes(a, b, kernel)
    )
    assert "cpu:lanes" in calls


@pytest.mark.parametrize("draws", [1, 3])
@pytest.mark.parametrize("features", [3, 40])
@pytest.mark.parametrize("labels", [False, True])
def test_batches_of_cmmd(labels, features, draws, calls):
    a, b = torch.randn(11, 4, features), torch.randn(11, 4 * draws, features)
    y = torch.randint(2, (11, 4)) if labels else torch.randn(11, 4, 2)
    options = {"draws": draws, "sigmas": features**0.5, "ridge": 0.5}
    loss = partial(fastmmd.cmmd, batch_dims=1, **options)
    assert_each_problem(
        lambda x, z: loss(x, y, z), lambda i, x, z: reference.cmmd(x, y[i], z, **options), a, b, [1] * 11
    )
    assert "cpu:lanes" in calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_one_feature_under_the_energy_kernel_is_counted_exactly(dtype, calls):
    a, b = (torch.randint(9, (19, rows, 1)).to(dtype) + 1e6 for rows in (6, 11))
    loss, exact = (partial(on.mmd2, kernel=kernels.Energy(), unbiased=True) for on in (fastmmd, reference))
    assert_each_problem(partial(loss, batch_dims=1), lambda _, x, y: exact(x, y), a, b, [1e-3] * 19)
    assert calls == ["cpu:shortcut", "cpu:lanes", "cpu"]


@pytest.mark.parametrize("redone", [(0, 1, 3), (2, 5), (1, 2, 8), (3, 4, 5, 6)], ids=str)
def test_any_problems_may_be_redone_together(redone, calls):
    a, b = torch.randn(12, 1, 1), torch.randn(12, 1, 1) + 3
    b[list(redone)] = a[list(redone)] + 1e-3
    loss, exact = partial(fastmmd.mmd2, sigmas=2.0, batch_dims=1), partial(reference.mmd2, sigmas=2.0)
    assert_each_problem(loss, lambda _, x, y: exact(x, y), a, b, [1e-3] * 12)
    assert "cpu:float64" in calls


@pytest.mark.parametrize("features", [3, 30])
@pytest.mark.parametrize("fair", [False, True])
def test_the_linear_kernel_needs_only_sums(fair, features, calls):
    a = torch.randn(13, 1, features)
    b = torch.randn(13, 5, features)
    options = {"kernel": kernels.Linear(), "fair": fair}

    def loss(x, draws):
        return fastmmd.kernel_score(x[:, 0], draws.transpose(0, 1).contiguous(), **options)

    assert_each_problem(loss, lambda _, x, y: reference.kernel_score(x[0], y, **options), a, b, [1] * 13)
    assert calls == ["cpu:shortcut", *["cpu:lanes"] * (features == 3), "cpu"]


def test_plain_problems_stay_in_float32_and_close_ones_do_not(calls):
    a, b = torch.randn(2, 40, 6, 5)
    loss = partial(fastmmd.mmd2, kernel=kernels.Energy(), batch_dims=1)
    loss(a, b.requires_grad_())
    assert calls == ["cpu:lanes", "cpu"]
    close, exact = a.flip(1) + 1e-4 * b.detach(), partial(reference.mmd2, sigmas=3.0)
    assert_each_problem(
        partial(loss, kernel=kernels.Gaussian(3.0)), lambda _, x, y: exact(x, y), a, close, [1] * 40
    )
    assert calls[2:] == ["cpu:float64", "cpu:lanes", "cpu"]
