"""Scores a run against held-out images, beside yardsticks that show what the numbers mean."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate as resize

import fastmmd
from fastmmd._scoring.estimates import CONFIDENCE
from fastmmd.features import Extractor, ModelUnavailable

from ._config import seed_number
from ._datasets import Dataset, load_dataset, read_images, resized, to_bytes, to_float
from ._pictures import save_labelled_rows
from ._run_folder import write_text
from ._sampling import Sampler
from ._scores import RRKE_ROWS, inception_scores, set_scores

BANDWIDTHS = (0.0, 0.08, 0.15, 0.3)
SPACES = ("dinov2", "inception", "pixels")  # first those that blur cannot win
SHOWN = 12
HEADINGS = {
    "mode_count": "mode count",
    "rrke": "RRKE",
    "mmd2": "MMD²",
    "kid": "KID",
    "kid_stderr": "± 95%",
    "frechet": "Fréchet",
    "inception_score": "Inception Score",
    "inception_score_std": "deviation over splits",
    "fid": "FID",
    "distance_ratio": "distance ratio",
    "own_image_share": "nearest is its own image",
}
NOVELTY_NOTE = (
    "The distance ratio is the median pixel distance from a sample to its nearest training image, over that "
    "of held-out images: 1 is as new as unseen data, and 0 is a copy. Blur lowers it too. The last column is "
    "the share of samples whose nearest training image is the one that gave them their code: near 1, the "
    "model reconstructs its training set."
)


def evaluate(
    folder: Path,
    *,
    count: int | None = None,
    bandwidths: Sequence[float] = BANDWIDTHS,
    features: Sequence[str] = SPACES,
    model: str | None = None,
    data: str | Path | None = None,
    held_out: str | Path | None = None,
    seed: int = 0,
    device: str | None = None,
) -> dict[str, Any]:
    sampler = Sampler.open(folder, device)
    features = [features] if isinstance(features, str) else features
    bandwidths = [bandwidths] if isinstance(bandwidths, int | float) else [float(h) for h in bandwidths]
    seed = int(seed_number(seed))
    extractors = [
        Extractor(name, model=model, device=str(sampler.device), logits=True)
        for name in dict.fromkeys(("pixels", *features))
    ]
    dataset = _dataset(sampler, data, held_out)
    if count is None:  # Equal sizes keep the training images' row comparable with the others.
        count = min(10_000 if sampler.device.type == "cuda" else 1000, len(dataset.images))
    real = dataset.held_out[
        torch.linspace(0, len(dataset.held_out) - 1, min(max(count, 2), len(dataset.held_out))).long()
    ]
    if count < 2 or len(real) < 2:
        raise ValueError(
            "evaluation needs at least 2 samples (--count) and 2 held-out images (--held-out PATH), "
            f"got {count} and {len(real)}"
        )
    rows, sets, sources = _image_sets(sampler, dataset, count, bandwidths, seed)
    report: dict[str, Any] = {"step": sampler.step, "count": count, "held_out": len(real), "seed": seed}
    report |= {"sigma": {}, "skipped": {}, "rows": rows, "blur": {"source": "grey blur", "bandwidth": None}}

    for extractor in extractors:
        try:
            _score(extractor, report, sets, real, sampler.device)
        except (ModelUnavailable, ModuleNotFoundError) as error:
            hint = '; pip install ".[eval]"' if isinstance(error, ModuleNotFoundError) else ""
            report["skipped"][extractor.name] = f"{error}{hint}"

    training = dataset.images.to(sampler.device, torch.float32)
    baseline = fastmmd.nearest(real.to(sampler.device), training).distances.median().item()
    pairs = []
    for row, images, own in zip(rows, sets, sources, strict=True):
        if row["source"] == "training images":
            row["novelty"] = {"distance_ratio": 0.0, "own_image_share": 1.0}  # by definition
            continue
        distances, indices = (
            part[:, 0].cpu() for part in fastmmd.nearest(images.to(sampler.device), training)
        )
        row["novelty"] = {
            "distance_ratio": distances.median().item() / baseline if baseline else None,
            "own_image_share": None if own is None else (indices == own).double().mean().item(),
        }
        if row["source"] == "generator":
            pairs += [
                (_name(row), images[:SHOWN]),
                ("nearest training image", dataset.images[indices[:SHOWN]]),
            ]
    save_labelled_rows(folder / "neighbours.png", pairs, "sample")
    shown = [(_name(row), images[:SHOWN]) for row, images in zip(rows, sets, strict=True)]
    save_labelled_rows(
        folder / "bandwidths.png",
        shown,
        "draw" if sources[0] is None else "training image that gave the code",
    )
    write_text(folder / "evaluation.json", json.dumps(report, indent=2) + "\n")
    write_text(folder / "evaluation.md", markdown(report))
    return report


def _dataset(sampler: Sampler, data: str | Path | None, held_out: str | Path | None) -> Dataset:
    config = dataclasses.replace(sampler.config, data=data or sampler.config.data)
    dataset = load_dataset(config, sampler.facts)
    if dataset.facts() != sampler.facts:
        raise ValueError(
            f"the data set in {config.data or config.dataset} is not the one this run trained on; give --data"
        )
    if held_out is None:
        return dataset
    height, width, channels = sampler.shape
    side = height if height == width else None
    images = resized(read_images(Path(held_out), config, side), side)
    if images.shape[1:3] != (height, width) or images.shape[3] > channels:
        raise ValueError(
            f"--held-out has images of shape {tuple(images.shape[1:])}, but the run's are {sampler.shape}"
        )
    return dataclasses.replace(dataset, held_out=images.expand(-1, -1, -1, channels))


def _image_sets(
    sampler: Sampler, dataset: Dataset, count: int, bandwidths: Sequence[float], seed: int
) -> tuple[list[dict[str, Any]], list[Tensor], list[Tensor | None]]:
    """For each row of the report: its description, its images, and the training images behind them."""
    config = sampler.config
    entries: list[tuple[str, float | None, Tensor, Tensor | None]] = []
    has_kde = config.loss == "cmmd" and config.recipe != "sharp"
    for bandwidth in bandwidths if has_kde else (None,):
        codes, noise, own = sampler.draw(count, bandwidth, seed)
        own = own if has_kde else None
        entries.append(("generator", bandwidth, sampler.render(sampler.generator, codes, noise), own))
    if sampler.decoder:
        bandwidth = min(bandwidths, key=lambda h: abs(h - config.bandwidth))
        codes, _, own = sampler.draw(count, bandwidth, seed)
        entries.append(
            (f"{config.partition.upper()} decoder", bandwidth, sampler.render(sampler.decoder, codes), own)
        )
    own = (
        torch.randperm(len(dataset.images), generator=torch.Generator().manual_seed(seed))
        if own is None
        else own
    )
    entries.append(("training images", None, dataset.images[own[: min(count, len(dataset.images))]], None))
    rows = [{"source": source, "bandwidth": bandwidth} for source, bandwidth, _, _ in entries]
    return rows, [entry[2] for entry in entries], [entry[3] for entry in entries]


def _grey_blur(images: Tensor) -> Tensor:
    """Training images at a quarter of their size and half their contrast: no use, yet good by some scores."""
    small = resize(to_float(images), [max(1, side // 4) for side in images.shape[1:3]], mode="area")
    return to_bytes(resize(small, images.shape[1:3], mode="bilinear") / 2)


def _score(
    extractor: Extractor, report: dict[str, Any], sets: list[Tensor], real: Tensor, device: torch.device
) -> None:
    reference = extractor(real)
    if extractor.name != "inception":
        # At the median itself, every set of images has about three modes.
        report["sigma"][extractor.name] = sigma = fastmmd.median_sigma(reference).item() / 2
    for row, images in zip([*report["rows"], report["blur"]], [*sets, _grey_blur(sets[-1])], strict=True):
        if extractor.name == "inception":
            row["inception"] = inception_scores(extractor(images), reference)
        else:
            row[extractor.name] = set_scores(extractor(images).to(device), reference.to(device), sigma)


def _name(row: dict[str, Any]) -> str:
    return row["source"] + ("" if row["bandwidth"] is None else f", h = {row['bandwidth']:g}")


def table(rows: list[dict[str, Any]], section: str) -> str:
    keys = list(rows[0][section])
    lines = [["images", *(HEADINGS.get(key, key) for key in keys)], ["---"] * (len(keys) + 1)]
    for row in rows:
        scores = [CONFIDENCE * value if key == "kid_stderr" else value for key, value in row[section].items()]
        lines.append([_name(row), *("–" if score is None else f"{score:.4g}" for score in scores)])
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def markdown(report: dict[str, Any]) -> str:
    rows = report["rows"]
    parts = [
        "# Evaluation",
        f"Step {report['step']:,}: {report['count']:,} samples against {report['held_out']:,} held-out "
        "images. Scores depend on these counts, and ± is a 95% interval. Training images show what real "
        "data scores, and grey blur shows which scores can be won without good pictures: in pixels, it "
        "often has the best RRKE and precision. Go by the Fréchet distance, KID and recall in a network's "
        "features.",
    ]
    if report["count"] > RRKE_ROWS:
        parts.append(f"RRKE is taken on seeded subsets of {RRKE_ROWS:,} rows.")
    for space in SPACES:
        if space in report["skipped"]:
            what = "The Inception Score and FID were" if space == "inception" else f"The {space} scores were"
            parts += [f"## {space}", f"{what} skipped: {report['skipped'][space]}"]
        elif space in rows[0]:
            sigma = f" (σ = {report['sigma'][space]:.4g})" if space in report["sigma"] else ""
            parts += [f"## {space}{sigma}", table([*rows, report["blur"]], space)]
    parts += ["## Novelty", table(rows, "novelty"), NOVELTY_NOTE]
    parts += ["![One row for each row of the tables](bandwidths.png)"]
    parts += ["![For each bandwidth, samples above their nearest training images](neighbours.png)"]
    return "\n\n".join(parts) + "\n"
