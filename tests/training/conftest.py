import numpy as np
import pytest

from fastmmd_train import Config, train


@pytest.fixture(scope="session")
def archive(tmp_path_factory):
    """100 noisy 8×8 images, dark or bright by their label."""
    path, labels = tmp_path_factory.mktemp("data") / "train.npz", np.arange(100) % 2
    images = np.random.default_rng(0).integers(60, size=(100, 8, 8, 3)) + 190 * labels[:, None, None, None]
    np.savez(path, images=images.astype(np.uint8), labels=labels * 5 + 2)
    return path


@pytest.fixture
def quick(archive, tmp_path):
    """Trains a very short run, and returns its folder."""

    def run(out="run", resume=False, overwrite=False, **settings):
        defaults = {
            "dataset": "images",
            "data": archive,
            "preset": "tiny",
            "steps": 6,
            "vae_steps": 5,
            "batch_size": 16,
            "device": "cpu",
        }
        return train(
            Config(**{**defaults, "out": tmp_path / out, **settings}), resume=resume, overwrite=overwrite
        )

    return run
