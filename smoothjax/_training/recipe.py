"""How a model is trained, as a value with `init` and a pure `step`."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import ArrayLike

from smoothjax._noise.base import Noise, check_noise
from smoothjax._program.modules import Model
from smoothjax._pytree import Pytree, static_field
from smoothjax._sampling.keys import one_seed
from smoothjax._training.parts import TrainState, split
from smoothjax._training.step import Batch, Function, advance, averaged, optimizer_of
from smoothjax._training.target import Target
from smoothjax._validation import Context, Numbers, check_count, check_positive, is_traced


@dataclasses.dataclass(frozen=True)
class Recipe(Pytree):
    """What `fit` does in each step, for a loop of your own.

    It is a pytree whose leaves are the numbers of the noise and of the target. Passed as an
    argument to a jitted function, a recipe with a new sigma or a new target compiles nothing.

    Attributes:
        noise: The noise that the model will be certified with.
        steps: The number of steps of the whole training, which the schedules need.
        target_radius: As in `fit`. It is kept as a `Target`. The other fields are as in `fit` too.

    Examples:
        >>> from flax import nnx
        >>> recipe = sj.Recipe(sj.Gaussian(0.5), steps=100, target_radius=0.5)
        >>> state = recipe.init(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), num_inputs=50)
        >>> state.memory.shape
        (50, 2)
    """

    noise: Noise
    _: dataclasses.KW_ONLY
    steps: int = static_field()
    target_radius: Numbers | Target | None = None
    loss: Function | None = static_field(default=None)
    attack: Function | Literal["auto"] | None = static_field(default="auto")
    warmup: float = static_field(default=0.1)
    num_samples: int = static_field(default=4)
    optimizer: optax.GradientTransformation | None = static_field(default=None)
    learning_rate: float | None = static_field(default=None)
    augment: Function | None = static_field(default=None)
    average: float | None = static_field(default=None)

    def __post_init__(self) -> None:
        check_noise(self.noise)
        check_count("steps", self.steps)
        check_count("num_samples", self.num_samples)
        if not 0 <= self.warmup <= 1:
            raise ValueError(f"`warmup` is a share of the steps, from 0 to 1, not {self.warmup}.")
        if isinstance(self.attack, str) and self.attack != "auto":
            raise ValueError(f'`attack` must be a function, "auto" or None, not {self.attack!r}.')
        if self.average is not None and not 0 < self.average < 1:
            raise ValueError(f"`average` is a decay such as 0.999, or None, not {self.average}.")
        if self.learning_rate is not None:
            check_positive("learning_rate", self.learning_rate)
            if self.optimizer is not None:
                raise ValueError("Pass `learning_rate` or an `optimizer` that has one, not both.")
        if self.target_radius is not None:
            if not self.noise.norm:
                raise ValueError(
                    f"`target_radius` moves inputs by small steps, which says nothing about "
                    f"{self.noise}. Leave it out."
                )
            if self.attack != "auto":
                raise ValueError("`target_radius` moves the inputs itself. Leave out `attack`.")
            if not isinstance(self.target_radius, Target):
                object.__setattr__(self, "target_radius", Target(self.target_radius))

    @property
    def _target(self) -> Target | None:
        """`target_radius`, in the type that `__post_init__` has given it."""
        return self.target_radius if isinstance(self.target_radius, Target) else None

    def init(
        self,
        model: Model,
        *,
        num_inputs: int | None = None,
        wrt: nnx.filterlib.Filter = nnx.Param,
    ) -> TrainState:
        """The state before the first step. It holds copies, so it is safe to donate.

        Args:
            model: An NNX module. Or a callable pytree, all of whose arrays are then trained, such
                as `jax.tree_util.Partial(net.apply, variables)` for Linen without BatchNorm.
            num_inputs: The size of the data set. A target needs it, unless its `rate` is 1.
            wrt: As in `fit`.
        """
        state = first_state(self, model, num_inputs, wrt)
        return state.replace(frozen=jax.tree.map(jnp.copy, state.frozen))

    def step(
        self,
        key: jax.Array,
        state: TrainState,
        inputs: ArrayLike,
        labels: ArrayLike,
        *,
        index: ArrayLike | None = None,
        sample_weights: ArrayLike | None = None,
        context: Context = None,
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        """Trains on one batch. Compile it as `jax.jit(Recipe.step, donate_argnames="state")`.

        Args:
            key: One key. It may be the same in every step, since the step's number is folded in.
            state: From `init` or from the last step.
            inputs: Floating-point inputs, or 8-bit pixels, which are divided by 255.
            labels: Their classes.
            index: Each input's position in the data set, by which a target remembers it.
            sample_weights: A factor for each input's loss.
            context: Data of each input that gets no noise, as in `certify`.

        Returns:
            The next state, and the batch's mean `loss` and `accuracy` on noisy copies.
        """
        arrays = (None if x is None else jnp.asarray(x) for x in (sample_weights, index))
        batch = Batch(jnp.asarray(inputs), jnp.asarray(labels), context, *arrays)
        state, (loss, accuracy) = advance(self, one_seed(key), state, batch)
        return state, {"loss": loss, "accuracy": accuracy}


def first_state(
    recipe: Recipe, model: Model, num_inputs: int | None, wrt: nnx.filterlib.Filter
) -> TrainState:
    """`Recipe.init`, but with the model's own frozen arrays, which must then not be donated."""
    memory, target = None, recipe._target
    if target is not None and num_inputs is not None:
        memory = target.init(num_inputs)
    elif target is not None and (is_traced(target.rate) or target.rate < 1):
        raise ValueError(
            "`target_radius` remembers a radius for each input, so it needs `num_inputs`, and "
            "an `index` with each batch. `Target(radius, rate=1)` remembers nothing."
        )
    graph, weights, rest, frozen = split(model, wrt)
    state = TrainState(
        weights=weights,
        rest=rest,
        moments=optimizer_of(recipe).init(weights),
        average=None if recipe.average is None else averaged(weights, rest),
        memory=memory,
        frozen=None,
        step=jnp.zeros((), jnp.uint32),
        graph=graph,
    )
    return jax.tree.map(jnp.copy, state).replace(frozen=frozen)
