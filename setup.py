from pathlib import Path

from setuptools import find_packages, setup

TRAIN = ["torchvision", "scikit-learn", "tqdm", "matplotlib", "pillow>=10.1", "timm"]
EVAL = ["transformers", "torch-fidelity", "torchvision", "pillow>=10.1", "tqdm"]
METRICS = ["torchmetrics"]

setup(
    name="fastmmd",
    version="0.1.0",
    description="Fast, accurate MMD, conditional MMD and kernel entropy for PyTorch",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=find_packages(include=["fastmmd*"]),
    package_data={"fastmmd": ["py.typed"], "fastmmd_train": ["py.typed"]},
    install_requires=["torch>=2.11", "numpy", "triton>=3.6; platform_system == 'Linux'"],
    extras_require={
        "train": TRAIN,
        "eval": EVAL,
        "metrics": METRICS,
        "bench": [*TRAIN, "pytest-benchmark", "pykeops", "geomloss", "hyppo", "rke-score"],
        "test": [*TRAIN, *EVAL, *METRICS, "pytest", "pytest-xdist", "pytest-benchmark"],
        "lint": ["ruff", "mypy"],
    },
)
