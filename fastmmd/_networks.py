"""The pretrained networks that give features, each with the preprocessing of its source."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, normalize
from tqdm import tqdm

DINOV2 = {"dinov2": "facebook/dinov2-small", "dinov2-large": "facebook/dinov2-large"}
DINOV2_SIDE, IMAGENET_MEAN, IMAGENET_DEVIATION = 224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SENTENCE_MODEL, MOST_TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 256


class ModelUnavailable(OSError):
    """A feature network's weights could not be downloaded or read."""


@contextlib.contextmanager
def _loading(source: str) -> Iterator[None]:
    try:
        yield
    except ModelUnavailable:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ModelUnavailable(f"cannot load the weights of {source}: {cause}") from error


def _pretrained(source: str, device: torch.device) -> tuple[Any, list[str]]:
    """A model from safetensors alone, and the weights that its checkpoint lacks."""
    from transformers import AutoModel
    from transformers.utils import logging

    logging.disable_progress_bar()
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # It would list a classifier's unused head.
    try:
        model, report = AutoModel.from_pretrained(
            source, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    finally:
        logging.set_verbosity(verbosity)
    if random := [key for key in report["missing_keys"] if "pooler" not in key]:
        raise ModelUnavailable(f"cannot load the weights of {source}: it lacks {sorted(random)[0]}")
    return model.to(device, torch.float32).eval(), list(report["missing_keys"])


class SentenceEncoder:
    """Maps sentences to unit vectors: the mean of a model's last states."""

    def __init__(self, model: str | None, device: str) -> None:
        self.source = model or SENTENCE_MODEL
        self.device = torch.device(device)

    @property
    def was_used(self) -> bool:
        return "_parts" in vars(self)

    @cached_property
    def _parts(self) -> tuple[Any, Any]:
        from transformers import AutoTokenizer

        with _loading(self.source):
            return AutoTokenizer.from_pretrained(self.source, trust_remote_code=False), _pretrained(
                self.source, self.device
            )[0]

    @torch.no_grad()
    def __call__(self, texts: list[str]) -> np.ndarray:
        tokenizer, model = self._parts
        order = np.argsort([len(text) for text in texts], kind="stable")  # Like lengths need little padding.
        rows = []
        for first in tqdm(range(0, len(texts), 64), desc="text", leave=False, delay=1, unit_scale=64):
            batch = [texts[index] for index in order[first : first + 64]]
            tokens = tokenizer(
                batch, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt"
            ).to(self.device)
            rows.append(
                normalize(
                    (model(**tokens).last_hidden_state * tokens.attention_mask[:, :, None]).sum(1), dim=1
                ).cpu()
            )
        return torch.cat(rows).numpy()[order.argsort()]


class ImageNetwork(NamedTuple):
    prepare: Callable[[Any], Tensor]  # one RGB picture of Pillow's, as the network takes it
    run: Callable[[Tensor], tuple[Tensor, Tensor | None]]  # a batch's features, and any logits
    preprocessing: str

    def crops(self) -> bool:
        """Whether it cannot see the ends of an oblong picture."""
        from PIL import Image, ImageOps

        middle = Image.new("RGB", (192, 64), "white")
        black_ends, white_ends = (ImageOps.expand(middle, (32, 0), colour) for colour in ("black", "white"))
        return torch.equal(self.prepare(black_ends), self.prepare(white_ends))


def image_network(name: str, source: str | None, device: torch.device) -> ImageNetwork:
    """`name` is "inception", one of `DINOV2`, or "" for a `source` as its makers use it."""
    with _loading(source or name):
        if source is None:
            return _fid_inception(device)
        from transformers import AutoConfig

        kind = AutoConfig.from_pretrained(source, trust_remote_code=False).model_type
        if kind == "timm_wrapper":
            return _from_timm(source, device, whole=name == "inception")
        if name == "inception":
            raise ValueError(f"it is a {kind} model, but inception takes timm's weights")
        unprocessed = Path(source).is_dir() and not (Path(source) / "preprocessor_config.json").exists()
        if kind == "dinov2" and (name or unprocessed):
            return _dinov2(source, device, as_on_torch_hub=name == "dinov2-large")
        return _from_transformers(source, device)


def _channels_first(picture: Any) -> Tensor:
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)


def _standardised(pixels: Tensor, mean: Any, deviation: Any) -> Tensor:
    return (pixels / 255 - torch.tensor(mean)[:, None, None]) / torch.tensor(deviation)[:, None, None]


def _fid_inception(device: torch.device) -> ImageNetwork:
    from torch_fidelity import utils

    layers = ["2048", "logits_unbiased"]
    model = utils.create_feature_extractor("inception-v3-compat", layers, cuda=False, verbose=False)
    return ImageNetwork(_channels_first, model.to(device), "torch-fidelity's")


def _dinov2(source: str, device: torch.device, as_on_torch_hub: bool) -> ImageNetwork:
    from PIL import Image

    model = _pretrained(source, device)[0]
    if as_on_torch_hub:
        _scale_positions_as_on_torch_hub(model.embeddings, DINOV2_SIDE // model.config.patch_size)

    def prepare(picture: Any) -> Tensor:
        square = picture.resize((DINOV2_SIDE, DINOV2_SIDE), Image.Resampling.BICUBIC)
        return _standardised(_channels_first(square), IMAGENET_MEAN, IMAGENET_DEVIATION)

    return ImageNetwork(
        prepare, lambda pixels: (model(pixel_values=pixels).pooler_output, None), "dgm-eval's"
    )


def _scale_positions_as_on_torch_hub(embeddings: Any, side: int) -> None:
    """dgm-eval runs DINOv2's own code, which scales the grid of positions by a tenth of a patch too much."""
    of_class, of_patches = embeddings.position_embeddings.detach().tensor_split([1], 1)
    trained = round(of_patches.shape[1] ** 0.5)
    if trained != side:
        grid = of_patches.unflatten(1, (trained, trained)).permute(0, 3, 1, 2)
        scaled = interpolate(grid, scale_factor=(side + 0.1) / trained, mode="bicubic").flatten(2).mT
        embeddings.position_embeddings = torch.nn.Parameter(torch.cat([of_class, scaled], 1))


def _from_timm(source: str, device: torch.device, whole: bool) -> ImageNetwork:
    """With `whole`, as an Inception network: it sees all of a picture, and gives its logits."""
    import timm

    place = "local-dir" if Path(source).is_dir() else "hf-hub"
    model = timm.create_model(f"{place}:{source}", pretrained=True).eval()
    model.to(device, memory_format=torch.channels_last)
    settings = timm.data.resolve_model_data_config(model)

    def stretched(picture: Any) -> Tensor:
        pixels = interpolate(
            _channels_first(picture)[None].float(), settings["input_size"][1:], mode="bilinear"
        )
        return _standardised(pixels[0], settings["mean"], settings["std"])

    def run(pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        maps = model.forward_features(pixels)
        return model.forward_head(maps, pre_logits=True), model.forward_head(maps) if whole else None

    if whole:
        return ImageNetwork(stretched, run, "bilinear")
    return ImageNetwork(timm.data.create_transform(**settings), run, "its own")


def _from_transformers(source: str, device: torch.device) -> ImageNetwork:
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    model, missing = _pretrained(source, device)

    def features(pixels: Tensor) -> Tensor:
        if hasattr(model, "get_image_features"):
            output = model.get_image_features(pixel_values=pixels)
            return normalize(getattr(output, "pooler_output", output), dim=1)
        output = model(pixel_values=pixels)
        # A classifier's checkpoint may lack the pooler, which would then be random.
        if getattr(output, "pooler_output", None) is not None and not missing:
            return output.pooler_output.flatten(1)
        states = output.last_hidden_state
        return states[:, 0] if states.ndim == 3 else states.flatten(2).mean(2)

    def prepare(picture: Any) -> Tensor:
        return processor(picture, return_tensors="pt").pixel_values[0]

    return ImageNetwork(prepare, lambda pixels: (features(pixels), None), "its own")
