"""What the parts of a model require of a certification, as a denoiser requires its sigma."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import jax
import numpy as np

from smoothjax._data.intake import intake_of
from smoothjax._noise.base import Noise
from smoothjax._validation import is_traced

Demand = Callable[[Noise], None]  # It raises if its part is not to be certified with this noise.
_MADE = contextvars.ContextVar[list[Demand] | None]("demands", default=None)


def demand(check: Demand) -> None:
    """For a module's `__call__`. Only a module that is really called thus has a say."""
    if (made := _MADE.get()) is not None:
        made.append(check)


@contextlib.contextmanager
def demands_met(model: object, noise: Noise, inputs: jax.Array | np.ndarray) -> Iterator[None]:
    """Encloses the tracing of a model, and then runs the checks that its parts asked for.

    A model that knows how its inputs are read, from a checkpoint or a hub, also checks them.
    """
    token = _MADE.set(made := list[Demand]())
    try:
        yield
    finally:
        _MADE.reset(token)
    for check in made:
        check(noise)
    if not is_traced(inputs):
        intake_of(model).check_pixels(inputs)
