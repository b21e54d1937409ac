"""Gives each image a code, and fixes the mini-batches."""

import math
import time

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, one_hot
from tqdm import trange

from ._config import Config
from ._datasets import Dataset, to_float
from ._mixture import fit_mixture
from ._models import Decoder, mlp, random_source, seed_for, seeded
from ._state import Partition

AUTOENCODER_BATCH = 128
PIXEL_DEVIATION = 0.3  # of the VAE's Gaussian likelihood, and of the DAE's input noise
BERNOULLI_DEVIATION = 1.0  # as loose as the usual VAE's cross-entropy, which leaves most dimensions unused
CLASS_RUN = 8  # A lone sample of a class would be pulled to the class mean.
KMEANS_ROWS = 20_000


def partition(config: Config, dataset: Dataset, device: torch.device, seconds: float = math.inf) -> Partition:
    """An autoencoder or a mixture stops after `seconds`, if it would take longer."""
    images, labels, decoder, mixture = dataset.images, None, None, None
    deadline = time.monotonic() + seconds
    if config.loss == "mmd":  # Plain GMMN draws fresh codes, so only their length matters.
        codes = torch.zeros(1, config.code_dim)
    elif config.partition in ("vae", "vae-means", "dae"):
        codes, decoder = _autoencode(config, images, device, deadline)
    elif config.partition == "random":
        codes = torch.randn(len(images), config.code_dim, generator=random_source(config.seed, "codes"))
    else:
        labels = _kmeans(config, images) if dataset.labels is None else dataset.labels
        codes = one_hot(labels).float() * 3  # as far out as Gaussian codes reach
        if config.recipe == "sharp":
            mixture = fit_mixture(config, images, labels, device, deadline)
    return Partition(codes, labels, _batches(config, len(images), labels), decoder, mixture)


def _batches(config: Config, count: int, labels: Tensor | None) -> Tensor:
    """(batches, size) image numbers. The last batch is filled from the first, so every image is used."""
    source = random_source(config.seed, "batches")
    order = torch.randperm(count, generator=source)
    if labels is not None:
        runs = order[labels[order].argsort(stable=True)].split(CLASS_RUN)
        order = torch.cat([runs[index] for index in torch.randperm(len(runs), generator=source)])
    size = max(2, min(config.batch_size, count))
    return order[torch.arange(math.ceil(count / size) * size) % count].view(-1, size)


def _autoencode(
    config: Config, images: Tensor, device: torch.device, deadline: float
) -> tuple[Tensor, dict[str, Tensor]]:
    variational, by_means = config.partition != "dae", config.partition == "vae-means"
    deviation = BERNOULLI_DEVIATION if by_means else PIXEL_DEVIATION
    with seeded(config.seed, "autoencoder"):
        encoder = mlp([images[0].numel(), *config.vae_widths, 2 * config.code_dim]).to(device)
        decoder = Decoder(config.code_dim, config.vae_widths, images.shape[1:]).to(device)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 1e-3, fused=True)
    picks = random_source(config.seed, "autoencoder batches")
    draws = torch.Generator(device).manual_seed(seed_for(config.seed, "autoencoder noise"))

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=draws, device=device)

    def encode(x: Tensor, drawn: bool = True) -> tuple[Tensor, Tensor | float]:
        """Codes, and their divergence from the prior."""
        mean, log_variance = encoder(x.permute(0, 2, 3, 1).flatten(1)).chunk(2, dim=1)
        if not (variational and drawn):
            return mean, 0.0
        log_variance = log_variance.clamp(max=10)
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return mean + (log_variance / 2).exp() * noise(mean), divergence

    for _ in trange(config.vae_steps, desc=config.partition, mininterval=0.5):
        if time.monotonic() > deadline:
            break
        x = to_float(images[torch.randint(len(images), (AUTOENCODER_BATCH,), generator=picks)].to(device))
        codes, divergence = encode(x if variational else x + PIXEL_DEVIATION * noise(x))
        loss = (decoder(codes) - x).square().sum() / (2 * deviation**2) + divergence
        optimizer.zero_grad()
        (loss / len(x)).backward()
        optimizer.step()

    with torch.no_grad():
        codes = torch.empty(len(images), config.code_dim)
        for part, target in zip(images.split(512), codes.split(512), strict=True):
            target.copy_(encode(to_float(part.to(device)), drawn=not by_means)[0])
        decoder.cpu()
        if not variational:  # σ_y and h assume unit scale; the decoder's first layer undoes the change.
            mean = codes.mean(0)
            spread = codes.std(0, correction=0).clamp(min=1e-6)
            codes = (codes - mean) / spread
            first = decoder.layers[0].state_dict()
            first["bias"] += first["weight"] @ mean
            first["weight"] *= spread
    return codes, decoder.state_dict()


def _kmeans(config: Config, images: Tensor) -> Tensor:
    from sklearn.cluster import MiniBatchKMeans

    def thumbnails(some: Tensor) -> Tensor:
        return torch.cat([adaptive_avg_pool2d(to_float(part), 8).flatten(1) for part in some.split(512)])

    fitted = thumbnails(images[:: math.ceil(len(images) / KMEANS_ROWS)])
    model = MiniBatchKMeans(min(config.clusters, len(fitted)), n_init=3, random_state=config.seed % 2**32)
    clusters = model.fit(fitted.numpy()).predict(thumbnails(images).numpy())
    return torch.from_numpy(clusters).unique(return_inverse=True)[1]
