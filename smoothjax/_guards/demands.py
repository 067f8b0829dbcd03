"""What the parts of a model require of a certification, as a denoiser requires its sigma.

A part may be anywhere inside a user's own function, where no search would find it. So it speaks up
itself, while the model is traced.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from smoothjax._noise.base import Noise

Demand = Callable[[Noise], None]  # It raises if its part is not to be certified with this noise.
_MADE = contextvars.ContextVar[list[Demand] | None]("demands", default=None)


def demand(check: Demand) -> None:
    """For a module's `__call__`. Only a module that is really called thus has a say."""
    made = _MADE.get()
    if made is not None:
        made.append(check)


@contextlib.contextmanager
def demands_met(noise: Noise) -> Iterator[None]:
    """Encloses the tracing of a model, and then runs the checks that its parts asked for."""
    made: list[Demand] = []
    token = _MADE.set(made)
    try:
        yield
    finally:
        _MADE.reset(token)
    for check in made:
        check(noise)
