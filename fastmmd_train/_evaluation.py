"""A run's scorecards against held-out images, beside yardsticks that show what the numbers mean."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

import fastmmd
from fastmmd._cli.score_table import markdown
from fastmmd._cli.toolkit import write_text
from fastmmd.features import Extractor, ModelUnavailable

from ._config import seed_number
from ._datasets import load_dataset, load_held_out, to_bytes, to_float
from ._pictures import save_labelled_rows
from ._sampling import Sampler

BANDWIDTHS = (0.0, 0.08, 0.15, 0.3)
SPACES = ("dinov2", "inception", "pixels")
SHOWN = 12
REPORT = """# Evaluation

Step {step:,}: {count:,} samples against {held_out:,} held-out images. Scores depend on these counts.
Training images show what real data score. Grey blur shows which scores can be won without good pictures: in
pixels, it often has the best RRKE and precision. Go by the Fréchet distance, KID and recall in a network's
features.

{sections}

The distance ratio is 1 for samples as new as unseen data, and 0 for copies; blur lowers it too. "Own image"
is the share of samples whose nearest training image is the one that gave them their code.

![One row for each row of the tables](bandwidths.png)

![For each bandwidth, samples above their nearest training images](neighbours.png)
"""


class ImageSet(NamedTuple):
    source: str
    bandwidth: float | None
    images: Tensor
    originals: Tensor | None = None  # the training image behind each

    @property
    def name(self) -> str:
        return self.source + ("" if self.bandwidth is None else f", h = {self.bandwidth:g}")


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
    sampler, seed = Sampler.open(folder, device), int(seed_number(seed))
    names = dict.fromkeys(["pixels", *([features] if isinstance(features, str) else features)])
    models = {"dinov2" if "dinov2" in names else "inception": model}
    extractors = [Extractor(name, model=models.get(name), device=str(sampler.device)) for name in names]
    config = dataclasses.replace(sampler.config, data=data or sampler.config.data)
    train, real, *_ = load_dataset(config, sampler.fingerprint)
    real = real if held_out is None else load_held_out(Path(held_out), config, sampler.shape)
    if count is None:  # Equal sizes keep the training images' row comparable with the others.
        count = min(10_000 if sampler.device.type == "cuda" else 1000, len(train))
    if count < 2 or len(real) < 2:
        need = "evaluation needs at least 2 samples (--count) and 2 held-out images (--held-out PATH)"
        raise ValueError(f"{need}, got {count} and {len(real)}")
    real = real[torch.linspace(0, len(real) - 1, min(count, len(real))).long()]
    sets = _image_sets(sampler, train, count, bandwidths, seed)
    rows: list[dict[str, Any]] = [{"source": each.source, "bandwidth": each.bandwidth} for each in sets]
    report: dict[str, Any] = {"step": sampler.step, "count": count, "held_out": len(real), "seed": seed}
    report |= {"sigma": {}, "skipped": {}, "rows": rows[:-1], "blur": rows[-1]}

    sections, neighbours = {}, []
    for extractor in extractors:
        space = extractor.name
        try:
            reference = extractor.extract(real)
        except (ModelUnavailable, ModuleNotFoundError) as error:
            hint = '; pip install ".[eval]"' if isinstance(error, ModuleNotFoundError) else ""
            report["skipped"][space] = f"{error}{hint}"
            what = "Inception Score and FID" if space == "inception" else f"{space} scores"
            sections[space] = f"## {space}\n\nThe {what} were skipped: {error}{hint}"
            continue
        report["sigma"][space] = sigma = fastmmd.median_sigma(reference.rows).item() / 2
        real_rows, originals = reference.rows.to(sampler.device), None
        if space == "pixels":
            real_rows, originals = real_rows.view(real.shape), extractor(train).to(sampler.device)
        scorer = fastmmd.Scorer(real_rows, train=originals, sigma=sigma, seed=seed)
        entries = []
        for row, each in zip(rows, sets, strict=True):
            samples, logits, *_ = extractor.extract(each.images)
            card = scorer(samples.to(sampler.device))
            row[space], novelty = card.scores(), {}
            if logits is not None:
                value, std = fastmmd.inception_score(logits, splits=min(10, len(logits)), seed=seed)
                row[space] |= {"fid": card.frechet, "inception_score": value, "inception_score_std": std}
            if card.nearest is not None:
                nearest = card.nearest.indices[:, 0].cpu()
                share = None if each.originals is None else (nearest == each.originals).double().mean().item()
                row["novelty"] = novelty = {"distance_ratio": card.distance_ratio, "own_image_share": share}
                if each.source == "generator":
                    neighbours.append((each.name, each.images))
                    neighbours.append(("nearest training image", train[nearest[:SHOWN]]))
            entries.append({"name": each.name} | row[space] | novelty)
        sections[space] = (
            f"## {space} (σ = {sigma:.4g})\n\nFeatures: {reference.origin}.\n\n{markdown(entries)}"
        )

    save_labelled_rows(folder / "neighbours.png", neighbours, SHOWN, "sample")
    columns = "draw" if sets[0].originals is None else "training image that gave the code"
    save_labelled_rows(folder / "bandwidths.png", [(each.name, each.images) for each in sets], SHOWN, columns)
    sections["pixels"] = sections.pop("pixels")  # last, as blur can win there
    tables = "\n\n".join(sections.values())
    write_text(folder / "evaluation.json", json.dumps(report, indent=2) + "\n")
    write_text(folder / "evaluation.md", REPORT.format(**report, sections=tables))
    return report


def _image_sets(sampler: Sampler, train: Tensor, count: int, given: Any, seed: int) -> list[ImageSet]:
    config, sets = sampler.config, []
    bandwidths = [given] if isinstance(given, int | float) else [float(h) for h in given]
    has_kde = config.loss == "cmmd" and config.recipe != "sharp"
    for bandwidth in bandwidths if has_kde else (None,):
        codes, noise, own = sampler.draw(count, bandwidth, seed)
        own = own if has_kde else None
        sets.append(ImageSet("generator", bandwidth, sampler.render(sampler.generator, codes, noise), own))
    if sampler.decoder:
        bandwidth = min(bandwidths, key=lambda h: abs(h - config.bandwidth))
        images = sampler.render(sampler.decoder, sampler.draw(count, bandwidth, seed).codes)
        sets.append(ImageSet(f"{config.partition.upper()} decoder", bandwidth, images, own))
    own = torch.randperm(len(train), generator=torch.Generator().manual_seed(seed)) if own is None else own
    own = own[: min(count, len(train))]
    # At a quarter of their size and half their contrast, they are no use, yet good by some scores.
    small = interpolate(to_float(train[own]), [max(1, side // 4) for side in train.shape[1:3]], mode="area")
    blurred = to_bytes(interpolate(small, train.shape[1:3], mode="bilinear") / 2)
    return [*sets, ImageSet("training images", None, train[own], own), ImageSet("grey blur", None, blurred)]
