"""Training for a chosen radius, guided by a remembered soft radius of each input.

Each step takes a rough reading of every input's distance from the boundary, and adds it to a
running mean. That mean decides how far the input is moved, and how much its loss weighs.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from smoothjax._data.matching import in_model_order
from smoothjax._noise.base import Noise
from smoothjax._program.modules import Model
from smoothjax._pytree import Pytree, static_field
from smoothjax._training.attack import locate_boundary
from smoothjax._training.losses import score_for
from smoothjax._validation import (
    Context,
    Numbers,
    check_count,
    check_inputs,
    check_positive,
    is_traced,
)

_LARGEST_READING = 6.0  # A flat spot of the model gives a huge one, which would linger for epochs.
_SHARES = ("rate", "reach", "floor", "delay")
_NUMBERS = (*_SHARES, "slack", "width", "head_start", "max_shift")
_DIVISORS = ("rate", "reach", "width")  # These may not be 0.


@dataclasses.dataclass(frozen=True)
class Target(Pytree):
    """The radius to train for, and how each input's soft radius steers training towards it.

    Certified accuracy at `r` counts the inputs whose radius exceeds `r`. Its gradient therefore
    comes only from inputs whose radius is near `r`, and that of the area under the curve from
    `low` to `high` comes equally from all inputs between the two. `weight` is that window, widened
    because an input's radius will still change. `distance` moves an input to just beyond the
    boundary, where its noisy copies give the most gradient, but never further than `high`.

    Both take an input's *score*, `z = Phi^-1(p)` for the probability `p` of its label. The soft
    radius, in standard deviations of the noise, estimates it. A *reading* is that estimate from one
    step's noise. Its error is about 1, so `step` keeps a running mean of each input's readings, in
    an array that is called the memory.

    `fit(target_radius=r)` is short for `fit(target_radius=Target(r))`. All the numbers may be
    traced, so new ones compile nothing.

    Attributes:
        radius: A radius in the units of the inputs, or a pair `(low, high)`. It is kept as a pair.
        rate: The share of each new reading in the running mean. At 1, nothing is remembered.
        reach: The window's lower end is multiplied by this share, and its upper end divided by it.
        slack: Both ends of the window then move outwards by this score.
        width: The scale of the window's logistic edges, as a score.
        floor: The weight far outside the window, where the weight well inside it is 1.
        delay: The share of training that passes before the weights start to count. They count in
            full when 1.6 times this share has passed.
        head_start: How far an input moves beyond its own score.
        max_shift: The longest move, in standard deviations of the noise.
        num_samples: The noisy copies from which each reading is taken.

    Examples:
        >>> target, scores = sj.Target((0.0, 1.0)), jnp.array([-2.0, 0.5, 3.0])
        >>> print(target.distance(scores, sj.Gaussian(0.5)))
        [0.  0.8 2. ]
    """

    radius: Numbers
    _: dataclasses.KW_ONLY
    rate: float = 0.25
    reach: float = 0.6
    slack: float = 0.5
    width: float = 0.3
    floor: float = 0.02
    delay: float = 0.25
    head_start: float = 0.3
    max_shift: float = 3.0
    num_samples: int = static_field(default=1)

    def __post_init__(self) -> None:
        check_count("num_samples", self.num_samples)
        object.__setattr__(self, "radius", _as_pair(self.radius))
        for name in _NUMBERS:
            value = getattr(self, name)
            if is_traced(value):
                continue
            check_positive(name, value, or_zero=name not in _DIVISORS)
            if name in _SHARES and value > 1:
                raise ValueError(f"`{name}` is a share, from 0 to 1, not {value}.")
            # With one type for all, a new value compiles nothing.
            object.__setattr__(self, name, np.float32(value))

    def _scores(self, noise: Noise) -> jax.Array:
        """The scores at which the noise certifies `low` and `high`."""
        return score_for(jnp.asarray(self.radius), noise)

    def weight(self, score: ArrayLike, noise: Noise) -> jax.Array:
        """How much inputs of these scores weigh, from `floor` to 1."""
        low, high = self._scores(noise)
        score = jnp.asarray(score)
        above = jax.nn.sigmoid((score - low * self.reach + self.slack) / self.width)
        beyond = jax.nn.sigmoid((score - high / self.reach - self.slack) / self.width)
        return self.floor + (1 - self.floor) * (above - beyond)

    def distance(self, score: ArrayLike, noise: Noise) -> jax.Array:
        """How far inputs of these scores move, in standard deviations of the noise."""
        _, high = self._scores(noise)
        longest = jnp.minimum(high, self.max_shift)
        return jnp.clip(jnp.asarray(score) + self.head_start, 0, longest)

    def init(self, num_inputs: int) -> jax.Array:
        """An empty memory. A row holds an input's weighted readings, and their total weight."""
        return jnp.zeros((check_count("num_inputs", num_inputs), 2), jnp.float32)

    def remember(
        self, memory: jax.Array, index: ArrayLike, reading: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Adds a reading for each of some inputs. Returns their mean scores, and the new memory.

        An input's first reading is its mean. An index beyond the memory gives NaN.
        """
        reading = jnp.clip(reading, -_LARGEST_READING, _LARGEST_READING).astype(jnp.float32)
        old = memory.at[index].get(mode="fill", fill_value=np.nan)
        new = old + self.rate * (jnp.stack([reading, jnp.ones_like(reading)], -1) - old)
        weighted_readings = new[:, 0]
        total_weight = new[:, 1]
        return weighted_readings / total_weight, memory.at[index].set(new)

    def step(
        self,
        key: jax.Array,
        memory: jax.Array | None,
        model: Model,
        inputs: ArrayLike,
        labels: ArrayLike,
        noise: Noise,
        *,
        index: ArrayLike | None,
        progress: ArrayLike,
        warmup: float = 0.1,
        context: Context = None,
    ) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """Prepares a batch for the loss. No gradient flows through the results.

        Args:
            key: Pass the same key to `noisy_logits`, so that the loss sees the same noise.
            memory: From `init` or from the last step. With None, only this reading is used.
            model: As in `certify`. It runs as a copy in evaluation mode.
            inputs: Floating-point inputs with a leading batch axis.
            labels: Their classes.
            noise: The noise family.
            index: Each input's position in the data set, which is its row of the memory.
            progress: The share of the training that is done after this step, from 0 to 1.
            warmup: The share of the training over which the moves grow to their full size.
            context: Data of each input that is neither noised nor moved, as in `certify`.

        Returns:
            The moved inputs, a weight for each input's loss, and the new memory. The mean of the
            weights is 1.
        """
        start = jax.lax.stop_gradient(check_inputs(in_model_order(model, inputs)))
        boundary = locate_boundary(key, model, start, labels, noise, context, self.num_samples)
        score = jax.lax.stop_gradient(boundary.distance.reshape(len(start)))
        if memory is not None:
            if index is None or jnp.shape(index) != score.shape:
                raise ValueError(
                    f"`index` must give the position of each of the {len(start)} inputs in the "
                    "data set, so that its radius can be remembered."
                )
            score, memory = self.remember(memory, index, score)

        distance = _ramp(progress, 0, warmup) * self.distance(score, noise)
        moved = start - distance.reshape(boundary.distance.shape) * boundary.outwards

        weight = jnp.maximum(self.weight(score, noise), 1e-20)  # With no floor, all may be 0.
        influence = _ramp(progress, self.delay, 0.6 * self.delay)
        weight = 1 + influence * (weight / weight.mean() - 1)
        return jax.lax.stop_gradient(moved), jax.lax.stop_gradient(weight), memory


def _as_pair(radius: Numbers) -> jax.Array | np.ndarray:
    """`(low, high)` from that or from one radius. A concrete one stays so under `jit`."""
    check_positive("target_radius", radius, or_zero=True)
    is_concrete = not is_traced(radius)
    numpy = np if is_concrete else jnp
    ends = numpy.asarray(radius, np.float32)
    is_reversed = is_concrete and ends.shape == (2,) and ends[0] > ends[1]
    if ends.shape not in ((), (2,)) or is_reversed:
        raise ValueError(
            f"`target_radius` must be a radius, or a pair (low, high) in that order, not {radius}."
        )
    return numpy.broadcast_to(ends, (2,))


def _ramp(progress: ArrayLike, start: ArrayLike, length: ArrayLike) -> jax.Array:
    """Rises in a line from 0 at `start` to 1 at `start + length`."""
    return jnp.clip(jnp.subtract(progress, start) / jnp.maximum(length, 1e-12), 0, 1)
