"""Seeded property tests."""

import random

import pytest
import torch

import fastmmd

pytestmark = pytest.mark.parametrize("seed", range(6))


@pytest.fixture
def drawn(seed, device):
    """Sets on a grid of 1/64, so that a shift by a power of two is exact."""
    pick = random.Random(seed)
    n, m, features = pick.randint(2, 70), pick.randint(2, 70), pick.choice([1, 3, 17, 130, 600])
    torch.manual_seed(seed)
    a, b = ((torch.randn(rows, features) * 64).round().div(64).to(device) for rows in (n, m))
    return a, b, [pick.uniform(0.3, 2) * features**0.5 for _ in range(pick.randint(1, 3))]


def test_mmd_is_symmetric_and_ignores_shifts_and_order(drawn, backend):
    a, b, sigmas = drawn
    value = fastmmd.mmd2(a, b, sigmas=sigmas, backend=backend).item()
    for first, second in ((b, a), (a + 4096, b + 4096), (a.flip(0), b)):
        assert fastmmd.mmd2(first, second, sigmas=sigmas, backend=backend).item() == pytest.approx(
            value, rel=6e-5, abs=6e-7
        )


def test_equal_sets_give_zero(drawn, backend):
    a, _, sigmas = drawn
    assert 0 <= fastmmd.mmd2(a, a.flip(0), sigmas=sigmas, backend=backend).item() <= 3e-7
    y = 3.0 * torch.arange(len(a), device=a.device)
    assert abs(fastmmd.cmmd(a, y, a.clone(), sigmas=sigmas, backend=backend).item()) <= 3e-7 * len(a)


def test_integer_weights_repeat_rows(drawn, backend):
    a, b, sigmas = drawn
    counts = torch.randint(3, (len(a),), device=a.device).index_fill(0, torch.tensor(0, device=a.device), 1)
    weighted = fastmmd.mmd2(a, b, a_weights=counts, sigmas=sigmas, backend=backend).item()
    repeated = fastmmd.mmd2(a.repeat_interleave(counts, 0), b, sigmas=sigmas, backend=backend).item()
    assert weighted == pytest.approx(repeated, rel=6e-5, abs=6e-7)


def test_gram_is_exactly_symmetric_with_a_full_diagonal(drawn, backend):
    a, _, sigmas = drawn
    gram = fastmmd.rbf_gram(a, sigmas=sigmas, backend=backend)
    assert torch.equal(gram, gram.T)
    assert (gram.diagonal() == len(sigmas)).all()


def test_labels_weigh_each_class_mmd(drawn, backend):
    a, _, sigmas = drawn
    x_gen, labels = a.flip(0) + 0.5, torch.arange(len(a), device=a.device) % 3
    expected = sum(
        (size / (size + 0.01)) ** 2
        * fastmmd.reference.mmd2(a[labels == label], x_gen[labels == label], sigmas=sigmas)
        for label, size in enumerate(labels.bincount().tolist())
    )
    assert fastmmd.cmmd(a, labels, x_gen, sigmas=sigmas, backend=backend).item() == pytest.approx(
        expected.item(), rel=3e-5, abs=1e-6
    )
