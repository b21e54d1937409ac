import math

import pytest
import torch

from fastmmd_train import _mixture
from fastmmd_train._config import resolve
from fastmmd_train._datasets import to_float
from fastmmd_train._ranks import Ranks
from fastmmd_train._recipes.sharp import SharpLoss
from fastmmd_train._state import Partition

CPU = torch.device("cpu")


@pytest.fixture
def config(tiny_resnet):
    return resolve({"dataset": "images", "recipe": "sharp", "encoder": tiny_resnet, "preset": "tiny"}, CPU)


def noise_images(count):
    return torch.randint(256, (count, 8, 8, 1), generator=torch.Generator().manual_seed(0)).byte()


def test_modes_keep_to_a_class_and_cannot_give_an_image_back(config):
    images, labels = noise_images(200), (torch.arange(200) % 5 == 0).long()
    mixture = _mixture.fit_mixture(config, images, labels, CPU, math.inf)
    modes = mixture["modes"]
    assert labels[mixture["images"]].tolist() == [0] * 160 + [1] * 40
    assert len(mixture["means"]) == 5 and modes[:160].max() < modes[160:].min()
    assert modes.bincount().min() >= 20
    offsets = to_float(images[mixture["images"]]).flatten(1) - mixture["means"][modes]
    missed = offsets - (mixture["coordinates"][:, None] @ mixture["axes"][modes].float())[:, 0]
    assert (missed.norm(dim=1) / offsets.norm(dim=1)).min() > 0.1 and missed.norm() < 0.7 * offsets.norm()


def test_a_training_condition_sketches_its_own_mode(config):
    images, labels = noise_images(170), torch.arange(170) % 2
    mixture = _mixture.fit_mixture(config, images, labels, CPU, math.inf)
    partition = Partition(3 * torch.eye(2)[labels], labels, torch.empty(0), mixture=mixture)
    loss = SharpLoss(config, images, partition, Ranks(CPU))
    centres = torch.cat([loss.conditions, torch.full((170, config.noise_dim - 1), 0.5)], 1)
    sketches, _ = loss.network(config, partition, (8, 8, 1))._start(centres)
    torch.testing.assert_close(sketches.flatten(1), mixture["means"][mixture["modes"]].float())


def test_a_deadline_fits_fewer_images_but_every_class(config, monkeypatch):
    monkeypatch.setattr(_mixture, "BASIS_IMAGES", 200)
    labels = torch.tensor([0] * 297 + [1, 1, 2])
    mixture = _mixture.fit_mixture(config, noise_images(300), labels, CPU, deadline=0)
    assert mixture["class_sizes"].tolist() == [47, 2, 1]


def test_identical_images_give_a_finite_mixture(config):
    images = torch.zeros(100, 8, 8, 1, dtype=torch.uint8)
    mixture = _mixture.fit_mixture(config, images, torch.zeros(100, dtype=torch.long), CPU, math.inf)
    assert (mixture["means"] == -1).all() and not mixture["axes"].any()
    assert mixture["coordinates"].isfinite().all()
