import platform
import runpy
from pathlib import Path

from setuptools import Extension, find_packages, setup

TRAIN = ["torchvision", "scikit-learn", "matplotlib", "pillow>=10.1", "timm", "filelock>=3.14", "gdown"]
EVAL = ["transformers", "timm", "torch-fidelity", "torchvision", "pillow>=10.1", "safetensors"]
TABLES = ["pandas>=2.2", "pyarrow>=14.0.1", "openpyxl", "matplotlib", "safetensors"]
METRICS = ["torchmetrics"]

NATIVE = "fastmmd/_engine/cpu/native"
INSTRUCTION_SETS = {
    "x86_64": {
        "avx2": ["-mavx2", "-mfma"],
        "avx512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"],
    },
    "aarch64": {"neon": []},
    "arm64": {"neon": []},
}
FLAGS = ["-std=gnu++17", "-O3", "-g0", "-pthread", "-fvisibility=hidden", "-Wno-psabi"]
FLAGS += ["-fno-math-errno", "-fno-wrapv", "-ffp-contract=fast"]
FLAGS += [f"-DSOURCE_DIGEST={runpy.run_path('fastmmd/_engine/cpu/sources.py')['digest']()}"]
# Optional: where they do not build, torch ops do their work.
NATIVE_LOOPS = [
    Extension(
        f"fastmmd._engine.cpu._{name}",
        [f"{NATIVE}/exports.cpp"],
        depends=sorted(map(str, Path(NATIVE).glob("*.h"))),
        extra_compile_args=[*FLAGS, *flags],
        extra_link_args=["-pthread"],
        optional=True,
    )
    for name, flags in INSTRUCTION_SETS.get(platform.machine(), {}).items()
    if platform.system() != "Windows"
]

setup(
    name="fastmmd",
    version=runpy.run_path("fastmmd/_version.py")["__version__"],
    description="Fast, accurate MMD, conditional MMD and kernel entropy for PyTorch",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=find_packages(include=["fastmmd*"]),
    package_data={"fastmmd": ["py.typed", "_engine/cpu/native/*"], "fastmmd_train": ["py.typed"]},
    ext_modules=NATIVE_LOOPS,
    install_requires=[
        "torch>=2.11",
        "numpy",
        "tqdm",
        # Plans launch compiled kernels directly, which is checked for these versions of Triton alone.
        "triton>=3.6,<3.10; platform_system == 'Linux'",
        "triton-windows>=3.6,<3.10; platform_system == 'Windows' and platform_machine == 'AMD64'",
    ],
    extras_require={
        "train": TRAIN,
        "eval": EVAL,
        "metrics": METRICS,
        "tables": TABLES,
        "bench": [
            *TRAIN,
            "pytest-benchmark",
            "pykeops",
            "geomloss",
            "hyppo",
            "rke-score",
            "ckatorch",
            "prdc",
            "torch-fidelity",
            *METRICS,
            *TABLES,
        ],
        "test": [
            *TRAIN,
            *EVAL,
            *METRICS,
            *TABLES,
            "polars",
            "prdc",
            "scoringrules>=0.10; python_version >= '3.11'",
            "pytest",
            "pytest-xdist",
        ],
        "lint": ["ruff", "mypy", "import-linter>=2.2"],
    },
)
