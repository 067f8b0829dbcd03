"""Rules for stopping early, and the looks at which they are asked.

A *look* is a number of samples at which the bound is computed and the rule is asked. The looks are
fixed in advance, and their levels sum to alpha. So all their bounds hold together, whatever rule
then picks among them. A rule decides only how much is certified, never whether it is true, and may
rest on guesses.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from smoothjax._pytree import Pytree
from smoothjax._validation import check_positive, is_traced

_FIRST_LOOK = 32
_GROWTH = 1.5
_LAST_SHARE = 0.5  # Of alpha. The other looks share the rest equally.
_OPTIMISM = 2.4  # In standard errors.
_AIM = 0.6  # Of the tolerance. Aiming inside it leaves room for the guess to be wrong.


@dataclasses.dataclass(frozen=True)
class StopAtRadii(Pytree):
    """Stops sampling an input once each of these radii is certified, or out of its reach.

    Radius 0 is always among them, since it says whether there is a prediction at all. Certified
    accuracy at these radii is nearly that of a full run. No other figure is measured, so a `Run`
    refuses to give one.

    Attributes:
        radii: A radius or a list of radii, in the units of the inputs.
    """

    radii: Any

    def __post_init__(self) -> None:
        check_positive("radii", self.radii, or_zero=True)
        numpy = jnp if is_traced(self.radii) else np  # Concrete radii stay so under `jit`.
        radii = numpy.array(self.radii, np.float32).ravel()
        if not radii.size:
            raise ValueError("`radii` must hold at least one radius.")
        if is_traced(radii) or radii.all():  # Radius 0 is missing, or may be.
            radii = numpy.pad(radii, (1, 0))
        object.__setattr__(self, "radii", radii)

    def _continues(self, radius: jax.Array, reach: jax.Array) -> jax.Array:
        """Whether each input goes on, from its radius so far and the one that it may reach."""
        radii = self.radii[None]
        is_certified = (radius[:, None] >= radii) & (radius[:, None] > 0)
        is_in_reach = (reach[:, None] >= radii) & (reach[:, None] > 0)
        return jnp.any(~is_certified & is_in_reach, axis=1)


@dataclasses.dataclass(frozen=True)
class StopWithin(Pytree):
    """Stops sampling an input once all the remaining samples would add little to its radius.

    The tolerance is an aim, judged from the votes so far. Only the certificate is guaranteed.

    Attributes:
        tolerance: How much radius may be given up, in the units of the inputs.
    """

    tolerance: ArrayLike

    def __post_init__(self) -> None:
        check_positive("tolerance", self.tolerance)
        if np.ndim(self.tolerance):
            raise ValueError(f"`tolerance` must be a scalar, not {self.tolerance}.")
        if not is_traced(self.tolerance):
            object.__setattr__(self, "tolerance", np.asarray(self.tolerance, np.float32)[()])

    def _continues(self, radius: jax.Array, reach: jax.Array) -> jax.Array:
        """Whether each input goes on, from its radius so far and the one that it may reach."""
        return reach - radius > _AIM * self.tolerance


Stop = StopAtRadii | StopWithin
"""A rule for stopping early: the type of the argument `stop`. It also works with `isinstance`."""


def plan_looks(num_samples: int, stop: Stop | None) -> tuple[list[int], list[float]]:
    """The sample counts at which to look, and each look's share of alpha."""
    if stop is not None and not isinstance(stop, Stop):
        raise TypeError(
            f"`stop` must be `sj.StopAtRadii(radii)`, `sj.StopWithin(tolerance)` or None, "
            f"not {stop!r}."
        )
    return looks_up_to(num_samples, stops=stop is not None)


def looks_up_to(num_samples: int, stops: bool) -> tuple[list[int], list[float]]:
    """The same for every rule. Stored radii are checked by this plan, so it must not change."""
    early = []
    look = _FIRST_LOOK
    while stops and look * 1.2 < num_samples:  # A look just before the last would save little.
        early.append(look)
        look = 4 * round(look * _GROWTH / 4)
    if not early:
        return [num_samples], [1.0]
    early_shares = [(1 - _LAST_SHARE) / len(early)] * len(early)
    return [*early, num_samples], [*early_shares, _LAST_SHARE]


def hopeful_misses(misses: jax.Array, seen: jax.Array, total: jax.Array) -> jax.Array:
    """A low guess at how many of all `total` samples will miss, from the first `seen`.

    The samples to come miss at the lower end of Wilson's (1927) interval.
    """
    missed = misses.astype(jnp.float32)
    drawn = seen.astype(jnp.float32)
    spread = _OPTIMISM * jnp.sqrt(missed * (drawn - missed) / drawn + _OPTIMISM**2 / 4)
    rate = jnp.maximum(missed + _OPTIMISM**2 / 2 - spread, 0) / (drawn + _OPTIMISM**2)
    to_come = (rate * (total.astype(jnp.float32) - drawn)).astype(jnp.int32)
    return misses + jnp.minimum(to_come, total - seen)
