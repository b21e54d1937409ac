"""All the scores of one model's samples against a reference set."""

import dataclasses
import functools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._checks import check_count
from .._engine.task import Options
from .._inputs import Array, Seed, as_tensor, check_finite, random_source, sample_sets, shuffled
from .._losses.bandwidths import bind, chosen_kernel, median_sigma
from .._losses.mmd import check_two_rows, mmd2
from .._tables.table import encoded_table
from ..kernels import Gaussian, Kernel, Polynomial, Sigmas
from . import fidelity
from .copies import CellCopyCheck, CopyCheck
from .diversity import mode_count, rrke
from .estimates import CONFIDENCE, Details, details

NEIGHBOURS = 5
MOST_KERNEL_ROWS = 4096  # for the scores under `kernel`, as RRKE takes cubic time
OPTIONS = Options()


@dataclass(frozen=True, kw_only=True)
class Scorecard:
    """What `scorecard` returns: one row of `python -m fastmmd rank`. docs/scoring.md explains each score.

    Attributes:
        rows: How many samples there are.
        kid, kid_stderr: `kid` of all rows, and its standard error.
        frechet: `frechet_distance`.
        precision, recall, density, coverage: `precision_recall`, or None for a set of five rows or fewer.
        mode_count, rrke, mmd2: Under the scorer's kernel, on at most 4,096 rows a side. MMD² is unbiased.
        copies, copying: The share of samples that lie nearer to a training row than 99% of the reference's
            rows do, and whether chance cannot explain it. Without `train`, these and the next two are None.
        distance_ratio: The samples' median distance to the training set, over the reference's.
        nearest: Each sample's nearest training row, as `fastmmd.nearest` gives it.
        failures: For each score that could not be had and is None, the cause.

    Example:
        >>> card = fastmmd.scorecard(torch.randn(200, 4), torch.randn(100, 4))
        >>> card.rows, card.scores()["kid"] == card.kid
        (100, True)
    """

    rows: int
    kid: float
    kid_stderr: float
    frechet: float | None
    precision: float | None = None
    recall: float | None = None
    density: float | None = None
    coverage: float | None = None
    mode_count: float | None
    rrke: float | None
    mmd2: float | None
    copies: float | None = None
    copying: bool | None = None
    distance_ratio: float | None = None
    nearest: fidelity.Neighbours | None = field(default=None, repr=False, compare=False)
    failures: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    _estimate: Details = field(repr=False, compare=False)

    def scores(self) -> dict[str, Any]:
        """The numbers by name, fit for JSON. Those about copies are left out if there was no training set."""
        unchecked = ("copies", "copying", "distance_ratio") if self.nearest is None else ()
        names = [each.name for each in dataclasses.fields(self) if each.repr and each.name not in unchecked]
        return {name: getattr(self, name) for name in names}

    def is_tied_with(self, other: "Scorecard") -> bool:
        """Whether the 95% interval of the difference in KID holds zero. Both need the same reference."""
        return abs(self.kid - other.kid) <= CONFIDENCE * error_of_difference(self._estimate, other._estimate)


def estimate_kid(samples: Tensor, reference: Tensor) -> Details:
    sets = [samples[None], reference[None]]
    return details(bind(Polynomial(), sets, OPTIONS), sets[0], sets[1], OPTIONS)


def error_of_difference(first: Details, second: Details) -> float:
    """The reference's rows move both estimates alike, so most of their share of the error drops out."""
    effects = torch.cat([first.b_effects, second.b_effects])
    shared, both = effects.cov()[0, 1] / effects.shape[1], first.variance + second.variance
    return math.sqrt((both - 2 * shared).clamp(min=both / 4))


class Scorer:
    """`scorecard` for many sets of samples, with the work on the reference done once: `scorer(samples)`.

    A call takes `rows` too. A card depends on no earlier call.

    Args:
        reference, train: Features of shape (n, ...), as tensors or arrays.
        sigma, kernel, seed: See `scorecard`.

    Raises:
        ValueError: As `scorecard` does.

    Example:
        >>> scorer = fastmmd.Scorer(torch.randn(300, 4))
        >>> scorer(torch.randn(200, 4)).kid < scorer(torch.randn(200, 4) + 1).kid
        True
    """

    @torch.no_grad()
    def __init__(
        self,
        reference: Array,
        *,
        train: Array | None = None,
        sigma: Sigmas | None = None,
        kernel: Kernel | None = None,
        seed: Seed = 0,
    ) -> None:
        self._reference = real = _checked_rows(reference=reference)[0]
        check_two_rows("a scorecard", 0, reference=real)
        if (
            sigma is None and kernel is None
        ):  # At the median itself, every set of images has about three modes.
            kernel = Gaussian(median_sigma(real).item() / 2)
        self.kernel = chosen_kernel("sigma", sigma, kernel, None)
        self._seed = int(torch.randint(1 << 62, (), generator=random_source(seed), device="cpu"))
        self._moments = functools.cache(lambda: fidelity.moments(real, OPTIONS))
        self._balls = fidelity.Balls(real, NEIGHBOURS, OPTIONS) if len(real) > NEIGHBOURS else None
        self._few = _at_most(real, MOST_KERNEL_ROWS, random_source(self._seed + 1))
        self._copy_check = None
        if train is not None:
            train, held_out = _checked_rows(train=train, reference=real)
            self._copy_check = CopyCheck(train, held_out, as_tensor("reference", reference).shape[1:])

    @torch.no_grad()
    def __call__(self, samples: Array, *, rows: int | None = None) -> Scorecard:
        samples, real = _checked_rows(samples=samples, reference=self._reference)
        check_two_rows("a scorecard", 0, samples=samples)
        if rows is not None:
            check_count("rows", rows, least=2)
        estimate = estimate_kid(samples, real)
        if not estimate.value.isfinite() or estimate.variance.isinf():
            raise ValueError("the samples' KID overflows; scale the features down")
        source = random_source(self._seed)
        kept = _at_most(samples, rows or len(samples), source)
        few = _at_most(kept, MOST_KERNEL_ROWS, source)
        optional: dict[str, Any] = self._copy_check(samples)._asdict() if self._copy_check else {}
        if self._balls and len(kept) > NEIGHBOURS:
            optional |= self._balls.scores(kept)._asdict()
        scores = {
            "frechet": lambda: fidelity.frechet_between(
                fidelity.moments(kept, OPTIONS), self._moments(), OPTIONS
            ),
            "mode_count": lambda: mode_count(few, kernel=self.kernel),
            "rrke": lambda: rrke(few, self._few, kernel=self.kernel),
            "mmd2": lambda: mmd2(few, self._few, kernel=self.kernel, unbiased=True),
        }
        failures = {}
        for name, score in scores.items():
            try:
                optional[name] = score().item()
            except (ValueError, MemoryError, torch.OutOfMemoryError) as error:
                optional[name], failures[name] = None, str(error)
        kid, kid_stderr = estimate.value.item(), math.sqrt(estimate.variance)
        return Scorecard(
            rows=len(samples),
            kid=kid,
            kid_stderr=kid_stderr,
            failures=failures,
            _estimate=estimate,
            **optional,
        )


def _checked_rows(**named: Array) -> list[Tensor]:
    sets = [rows[0].detach() for rows in sample_sets(0, **named)[0]]
    check_finite(**dict(zip(named, sets, strict=True)))
    return sets


def _at_most(rows: Tensor, count: int, source: torch.Generator | None) -> Tensor:
    return rows if len(rows) <= count else rows[shuffled(len(rows), source)[:count].to(rows.device)]


def scorecard(
    reference: Any,
    samples: Any,
    *,
    train: Any = None,
    rows: int | None = None,
    sigma: Sigmas | None = None,
    kernel: Kernel | None = None,
    seed: Seed = 0,
) -> Scorecard:
    """A paper's row of scores for one model: KID, Fréchet distance, precision and recall, modes and copies.

    Args:
        reference: Real data that were held out of training: features of shape (n, ...), or a data frame,
            whose columns alone decide how all frames are encoded.
        samples: The model's samples, in the same form.
        train: The training set, in the same form, to look for copies of it. If the rows are pictures, as
            N×H×W×C or N×C×H×W, their mirror images count too.
        rows: How many random samples the scores that depend on their number use; by default, all. KID and
            the search for copies always use all.
        sigma, kernel: For the mode count, RRKE and MMD²; by default a Gaussian at half the reference's median
            distance.
        seed: An integer or a `torch.Generator`, for those random rows.

    Returns:
        A `Scorecard`. For several models or checkpoints, a `Scorer` saves work.

    Raises:
        ValueError: For a set of one row, features that do not match, NaN or infinity.

    Example:
        >>> train, held_out = torch.randn(2, 300, 8)
        >>> card = fastmmd.scorecard(held_out, train + 0.001, train=train)
        >>> card.copies, card.copying
        (1.0, True)
    """
    named = {"reference": reference, "samples": samples, **({} if train is None else {"train": train})}
    if (table := encoded_table(named, by_reference=True)) is None:
        return Scorer(reference, train=train, sigma=sigma, kernel=kernel, seed=seed)(samples, rows=rows)
    sets, cells = table.rows(), table.cells()
    card = Scorer(sets[0], sigma=sigma, kernel=kernel, seed=seed)(sets[1], rows=rows)
    return (
        card
        if train is None
        else dataclasses.replace(card, **CellCopyCheck(cells[2], cells[0])(cells[1])._asdict())
    )
