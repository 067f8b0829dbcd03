"""What a kind of certificate provides, so that it can be logged.

A `Task` gives the engine its question (`ask`), picks each finished input's class (`choose`), and
turns counts into radii (`prove`). That last step needs no model, so it also checks a stored log.

The last bit of a bound depends on the shapes that it is compiled for. Every radius in a log comes
from `Task.prove`, in blocks of one size, so split, extended and reanalyzed runs equal fresh ones.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from smoothjax._certification.stopping import Stop
from smoothjax._noise.base import Noise, Shape
from smoothjax._runs.settings import Options
from smoothjax._sampling.question import Findings, Question

DIGITS = 6  # The significant digits of a radius in a log.
NO_CLASS = -1  # Stands for the votes of rows with a NaN.
_BLOCK = 128  # Rows in one call.


class LookCounts(NamedTuple):
    """Each row's counts at one *look*: a number of samples at which a run may stop.

    Attributes:
        top: The votes for the candidate.
        rival: The most votes of any other class.
        samples: The estimation samples up to that look.
    """

    top: np.ndarray
    rival: np.ndarray
    samples: np.ndarray


class Evidence(NamedTuple):
    """What the rows of a log say of their inputs.

    Attributes:
        votes: For each row, a dict from classes to their votes at the end.
    """

    label: np.ndarray
    candidate: np.ndarray
    look: LookCounts
    votes: np.ndarray


class Chosen(NamedTuple):
    """What finished inputs are to be certified on. Without a `best_look`, the last one counts."""

    candidate: np.ndarray
    best_look: LookCounts | None


class Proven(NamedTuple):
    """The certificate of each row."""

    prediction: np.ndarray
    radius: np.ndarray


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """A kind of certificate, with the noise and the options of one run.

    Attributes:
        pattern: A regular expression for its `name`.
        unit: What its radii measure. `{norm}` and `{name}` are filled in.
        predicts_label: Whether it certifies the label, and not the class with the most votes.
        exact: Whether its samples are fixed, so that no key or `alpha` matters.
    """

    noise: Noise
    options: Options
    pattern: ClassVar[str]
    unit: ClassVar[str] = "l{norm:g} radius ({name})"
    predicts_label: ClassVar[bool] = False
    exact: ClassVar[bool] = False

    @staticmethod
    @abc.abstractmethod
    def claims(noise: Noise, options: Options) -> bool:
        """Whether these arguments ask for this kind."""

    @property
    def name(self) -> str | None:
        """What `Run.task` and the log's `norm` column call it."""
        return self.pattern or None

    @abc.abstractmethod
    def ask(self, shape: Shape, stop: Stop | None) -> tuple[Question, Options]:
        """Checks the options. Returns the question, and the options as the log keeps them."""

    def check_logits(self, num_logits: int) -> None:  # noqa: B027
        """Raises if there is nothing to certify for a model with so many classes."""

    @abc.abstractmethod
    def choose(self, findings: Findings) -> Chosen:
        """Each finished input's candidate, and its best look if there is more than the last."""

    @abc.abstractmethod
    def prove(self, evidence: Evidence, slack: float) -> Proven:
        """The predictions and radii, rounded down. `slack` is added to the score."""

    @abc.abstractmethod
    def most(self) -> float:
        """The radius of unanimous votes."""

    def shortfall(self, radius: float) -> str | None:
        """Says why no input can reach this radius, if none can."""
        most = self.most()
        if radius > most:
            return f"its settings certify at most {most:.4g}."
        return None


def in_blocks(function: Callable[[np.ndarray], ArrayLike], size: int, *shape: int) -> np.ndarray:
    """Calls a function of row numbers on all `size` rows. Each row's result has this shape."""
    results = np.zeros((size, *shape))
    with jax.set_mesh(None), jax.default_device(_device_for_proofs()):
        for first in range(0, size, _BLOCK):
            # The last block repeats its last row, so that it has the same size as the others.
            rows = np.minimum(np.arange(first, first + _BLOCK), size - 1)
            results[rows] = function(rows)
    return results


def _device_for_proofs() -> jax.Device:
    """The CPU if possible. On an accelerator, a proof would wait behind the sampling."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves it out.
        return jax.local_devices()[0]
