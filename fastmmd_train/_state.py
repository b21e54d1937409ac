"""What a run consists of, as its checkpoint stores it."""

from dataclasses import dataclass, fields
from typing import Any, TypedDict

from torch import Tensor

Weights = dict[str, Tensor]


class Fingerprint(TypedDict):
    """Enough about the data to sample without them, and to recognise them again."""

    shape: tuple[int, ...]
    sha256: str
    classes: tuple[str, ...]


class Mixture(TypedDict):
    """The first three have a row for each fitted image, sorted by class."""

    images: Tensor  # its number in the data set
    modes: Tensor
    coordinates: Tensor  # along its mode's axes, with unit variance
    class_sizes: Tensor
    means: Tensor  # (modes, sketch values), float16
    axes: Tensor  # (modes, rank, sketch values), float16


@dataclass(frozen=True)
class Partition:
    codes: Tensor  # one for each image
    labels: Tensor | None  # its class or cluster, if the codes stand for those
    batches: Tensor  # (batches, size) image numbers
    decoder: Weights | None = None
    mixture: Mixture | None = None


@dataclass(frozen=True)
class Learned:
    generator: Weights
    average: Weights | None
    optimizer: dict[int, Weights]
    scaler: dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    data: Fingerprint
    processes: int
    partition: Partition
    learned: Learned
    step: int = 0
    seconds: float = 0.0  # of wall time, over all starts

    def flat(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name not in ("partition", "learned")}
        return own | vars(self.partition) | vars(self.learned)

    @staticmethod
    def from_flat(stored: dict[str, Any]) -> "Checkpoint":
        def build(kind: Any, source: dict[str, Any]) -> Any:
            return kind(**{field.name: source[field.name] for field in fields(kind)})

        parts = {"partition": build(Partition, stored), "learned": build(Learned, stored)}
        return build(Checkpoint, stored | parts)
