"""Every setting of a run, with its help text, its limits and where its default comes from."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastmmd._cli.toolkit import KERNEL_HELP, RANGES, named_kernel

DATASETS = ("digits", "mnist", "cifar10", "celeba", "images")
DISCRETE = ("kmeans", "labels")
PARTITIONS = ("vae", "vae-means", "dae", *DISCRETE, "random")
AMP = ("auto", "off", "bfloat16", "float16")
LARGEST_SIDE = 256
PAPER_PRESET_MEMORY = 7 << 30
UNLIMITED_STEPS = 999_999_999  # for a run that the clock ends

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {"widths": (32, 16), "vae_widths": (128, 64)},
    "small": {"widths": (256, 128, 64), "vae_widths": (512, 256)},
    "paper": {"widths": (4096, 2048, 1024), "vae_widths": (1024, 512, 256), "checkpoint_every": 10_000}
    | {"steps": 50_000, "vae_steps": 10_000},
}
RECIPES: dict[str, dict[str, Any]] = {
    "paper": {},
    "features": {"feature_weight": 2.0, "texture_weight": 30.0, "average": 0.995, "learning_rate": 3e-3},
    "sharp": {
        **{"partition": "labels", "clusters": 10, "noise_dim": 17, "bandwidth": 0.0, "batch_size": 32},
        **{"texture_weight": 10.0, "learning_rate": 2e-3, "betas": (0.5, 0.99), "average": 0.99},
    },
}
SHARP_PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {"widths": (32, 16, 8), "steps": 1000},
    "small": {"widths": (128, 64, 32), "steps": 1500},
    "paper": {"widths": (1024, 512, 256), "steps": 60_000}
    | {"batch_size": 160, "learning_rate": 5e-4, "average": 0.999},
}


def _setting(text: str, default: Any = None, **limits: Any) -> Any:
    """A field that is None until `resolve`, so that a resumed run can tell what was asked for.

    `free` settings may change on resume. `least` and `below` bound numbers, which are otherwise positive.
    """
    return dataclasses.field(default=None, metadata={"help": text, "default": default, **limits})


@dataclass(frozen=True)
class Config:
    """The settings of a run. Those left at None come from the preset, the recipe or a resumed run.

    Args:
        dataset: "digits", "mnist", "cifar10", "celeba" or "images".
        **settings: One for each flag of `python -m fastmmd_train cifar10 --help`. `train` checks them.

    Example:
        >>> fastmmd_train.Config("cifar10", preset="small", minutes=5).steps is None
        True
    """

    dataset: str = _setting("the data set", choices=DATASETS)
    data: str | Path = _setting("a torchvision root, a .npz or .npy file, or a folder", free=True)
    out: str | Path = _setting("the run folder (default: runs/DATASET)", free=True)
    key: str = _setting("the array to take from an archive (default: images)")
    size: int = _setting("crop and scale images to this side", below=LARGEST_SIDE + 1)
    layout: str = _setting("of an array whose shape leaves it open", choices=("nhwc", "nchw"))
    value_range: str = _setting("of an array or deep files: 0..1, -1..1, 0..255 or more", choices=RANGES)
    limit: int = _setting("train on this many images")
    hold_out: int = _setting("images to evaluate on, without a test set (default: 10%%, to 2,000)", least=0)

    preset: str = _setting("model size and step counts (default: by device)", choices=PRESETS)
    recipe: str = _setting("on pixels, on features too, or new pictures by class", "paper", choices=RECIPES)
    loss: str = _setting("mmd is the plain GMMN baseline", "cmmd", choices=("cmmd", "mmd"))
    partition: str = _setting("what gives each image its code", "vae", choices=PARTITIONS)
    steps: int = _setting("of the generator, unless the preset says; may grow on resume", 4000, free=True)
    vae_steps: int = _setting("of the VAE or DAE, unless the preset says", 2000, least=0)
    seed: int = _setting("seeds everything", 0, least=0, below=1 << 63)
    batch_size: int = _setting("images in a fixed mini-batch", 64, least=2, below=8193)
    code_dim: int = _setting("dimensions of a code (default: 16 for digits and MNIST, else 64)")
    noise_dim: int = _setting("uniform noise dimensions (default: 2; 16 by class; 17 for sharp)", least=0)
    clusters: int = _setting("parts of the kmeans partition", 32)
    widths: tuple[int, ...] = _setting("the generator's channels; larger images add narrower layers")
    vae_widths: tuple[int, ...] = _setting("the hidden layers of the VAE or DAE")
    learning_rate: float = _setting("of Adam", 1e-3)
    betas: tuple[float, ...] = _setting("of Adam", (0.9, 0.999), least=0, below=1)
    sigmas: tuple[float, ...] = _setting("bandwidths for pixels in [-1, 1] (default: the paper's, scaled)")
    y_sigmas: tuple[float, ...] = _setting("bandwidths for codes", (1.0,))
    ridge: float = _setting("λ", 0.01)
    bandwidth: float = _setting("h of the sampling KDE (default: 0.3; CIFAR-10: 0.15)", least=0, free=True)

    encoder: str = _setting("the frozen ResNet: a timm name, or a folder", "timm/resnet18.a1_in1k")
    feature_weight: float = _setting("of CMMD on the encoder's feature maps", 0.0, least=0)
    texture_weight: float = _setting("of MMD on the encoder's local features", 0.0, least=0)
    average: float = _setting("decay of the weights' average, which is sampled", 0.0, least=0, below=1)

    device: str = _setting("default: cuda if there is one", free=True)
    backend: str = _setting("of fastmmd", "auto", choices=("auto", "triton", "torch"), free=True)
    amp: str = _setting("the generator's mixed precision; auto is off on CPU", "auto", choices=AMP)
    channels_last: bool = _setting("the generator's memory format", True)
    fused_adam: bool = _setting("one kernel for the optimiser", True)
    cuda_graph: bool = _setting("capture the step in a CUDA graph", True, free=True)
    resident: bool = _setting("keep the images on the device", True, free=True)
    checkpoint_every: int = _setting("steps between checkpoints", 1000, free=True)
    log_every: int = _setting("steps between looks at the loss, each of which synchronises", 50, free=True)
    minutes: float = _setting("the whole run's time, with its set-up; may grow on resume", free=True)
    kernel: str = _setting(f"on pixels, with --sigmas as its bandwidths: {KERNEL_HELP}", "gaussian")
    y_kernel: str = _setting("on codes, with --y-sigmas as its bandwidths", "gaussian")


FIELDS = {field.name: field for field in dataclasses.fields(Config)}
DEFAULTS = {name: field.metadata["default"] for name, field in FIELDS.items()}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def seed_number(seed: int | torch.Generator) -> int:
    """Draws are seeded by a number and their purpose, so a generator gives that number."""
    if isinstance(seed, torch.Generator):
        return int(torch.randint(1 << 31, (), generator=seed, device=seed.device))
    return seed


def given_settings(config: Config) -> dict[str, Any]:
    """The settings that are not None, checked, and in the form that is stored."""
    given = {}
    for name, field in FIELDS.items():
        value, limits = getattr(config, name), field.metadata
        if value is None:
            continue
        if name == "seed":
            value = seed_number(value)
        if isinstance(value, np.generic | np.ndarray):
            value = value.tolist()
        if "choices" in limits and value not in tuple(limits["choices"]):
            raise ValueError(f"{flag(name)} must be one of {', '.join(limits['choices'])}, got {value!r}")
        if field.type in (tuple[int, ...], tuple[float, ...]):
            value = tuple(value) if isinstance(value, tuple | list) else (value,)
            if not value or (name == "betas" and len(value) != 2):
                raise ValueError(f"{flag(name)} has the wrong number of values: {value}")
        if field.type in (int, float, tuple[int, ...], tuple[float, ...]):
            for number in value if isinstance(value, tuple) else (value,):
                _check_number(name, number, field.type in (int, tuple[int, ...]), limits)
        if name.endswith("kernel"):
            named_kernel(value, 1.0)
        given[name] = str(value) if isinstance(value, Path) else value
    if "dataset" not in given:
        raise ValueError(f"Config needs a dataset: one of {', '.join(DATASETS)}")
    return given


def _check_number(name: str, number: Any, whole: bool, limits: Any) -> None:
    if not isinstance(number, int if whole else int | float):
        raise TypeError(f"{flag(name)} must be {'an integer' if whole else 'a number'}, got {number!r}")
    least, below = limits.get("least"), limits.get("below", math.inf)
    if not (number > 0 if least is None else number >= least) or not number < below:
        lower = "positive" if least is None else f"at least {least}"
        upper = "finite" if below == math.inf else f"at most {below - 1}" if whole else f"below {below}"
        raise ValueError(f"{flag(name)} must be {lower} and {upper}, got {number}")


def _length(given: dict[str, Any]) -> dict[str, Any]:
    """Whichever of steps and minutes is given alone ends the run alone."""
    return {"steps": UNLIMITED_STEPS} if "minutes" in given else {"minutes": None} if "steps" in given else {}


def resolve(given: dict[str, Any], device: torch.device) -> Config:
    dataset, recipe = given["dataset"], given.get("recipe", "paper")
    discrete = given.get("partition") in DISCRETE
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    preset = given.get("preset", "paper" if memory >= PAPER_PRESET_MEMORY else "small")
    by_data: dict[str, Any] = {
        "code_dim": 16 if dataset in ("digits", "mnist") else 64,
        "noise_dim": 16 if discrete else 2,
        "bandwidth": 0.0 if discrete else 0.15 if dataset == "cifar10" else 0.3,
    }
    chosen = PRESETS[preset] | RECIPES[recipe] | (SHARP_PRESETS[preset] if recipe == "sharp" else {})
    config = Config(**DEFAULTS | by_data | chosen | {"preset": preset} | _length(given) | given)
    by_class = config.partition in DISCRETE and config.loss == "cmmd"
    if recipe == "sharp" and not (by_class and config.noise_dim):
        raise ValueError("--recipe sharp needs --partition labels or kmeans, some --noise-dim, and no --loss")
    return config


def resumed(stored: dict[str, Any], given: dict[str, Any]) -> Config:
    """The stored settings, refusing any change that would make this a different run."""
    stored = {name: stored.get(name, default) for name, default in DEFAULTS.items()}
    stored = {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}
    changed = [
        f"{name if name == 'dataset' else flag(name)} was {stored.get(name)} and is now {value}"
        for name, value in given.items()
        if not FIELDS[name].metadata.get("free") and value != stored.get(name)
    ]
    if changed:
        raise ValueError(f"cannot resume with changed settings: {'; '.join(changed)}")
    return Config(**{**stored, **_length(given), **given})
