"""What the parts of a model require of a certification, as a denoiser requires its sigma.

A part may be anywhere inside a user's own function, where no search would find it. So it speaks up
itself, while the model is traced.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from smoothjax._noise.base import Noise
from smoothjax._validation import is_traced

Demand = Callable[[Noise], None]  # It raises if its part is not to be certified with this noise.
_MADE = contextvars.ContextVar[list[Demand] | None]("demands", default=None)
_TOLERANCE = 0.02  # Of sigma. Neighbouring timesteps differ by about 1%.


@dataclasses.dataclass(frozen=True)
class SigmaDemand:
    """That of a denoiser. It is a record, so that a checkpoint can keep it."""

    sigma: float

    def __call__(self, noise: Noise) -> None:
        if is_traced(noise.scale_as_given):
            return
        deviations = np.asarray(noise.scale_as_given, float) * noise.deviation_in_scales
        typical = np.sqrt(np.mean(deviations[deviations > 0] ** 2))
        if not noise.norm or abs(typical / self.sigma - 1) > _TOLERANCE:
            raise ValueError(
                f"The denoiser is for sigma {self.sigma:g}, but the noise is {noise}, so accuracy "
                "would suffer. Build it with `pretrained_denoiser(name, sigma)` for this noise. If "
                "the difference is meant, set `denoiser.sigma = None`."
            )


def demand(check: Demand) -> None:
    """For a module's `__call__`. Only a module that is really called thus has a say."""
    made = _MADE.get()
    if made is not None:
        made.append(check)


@contextlib.contextmanager
def demands_met(noise: Noise) -> Iterator[list[Demand]]:
    """Encloses the tracing of a model, and then runs the checks that its parts asked for."""
    made: list[Demand] = []
    token = _MADE.set(made)
    try:
        yield made
    finally:
        _MADE.reset(token)
    for check in made:
        check(noise)
