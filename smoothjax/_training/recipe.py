"""How a model is trained, as a value with `init` and a pure `step`.

A step augments the batch, lets the attack or the target move it, takes the gradient of the loss,
and updates the weights and their running average. `fit` is a loop around it.
"""

import dataclasses
import functools
from typing import Any, Literal, TypeAlias, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.typing import ArrayLike

from smoothjax._data.labelled import Minibatch, scaled
from smoothjax._data.matching import in_model_order
from smoothjax._noise.base import Noise, check_noise
from smoothjax._program.modules import Model
from smoothjax._pytree import Pytree, static_field
from smoothjax._sampling.keys import as_key, fold_in, one_seed
from smoothjax._training.attack import boundary_shift
from smoothjax._training.augment import Augment, check_augment
from smoothjax._training.cheap import cheap_step
from smoothjax._training.descent import Descent
from smoothjax._training.losses import soft_radius_loss
from smoothjax._training.optimizers import adamw, muon, schedule
from smoothjax._training.parts import (
    TrainState,
    averaged,
    put_together,
    take_apart,
)
from smoothjax._training.protocols import (
    Function,
    Metrics,
    TrainStep,
    attacked,
    by_pixel,
)
from smoothjax._training.target import Target
from smoothjax._validation import (
    Context,
    Numbers,
    as_float,
    check_count,
    check_inputs,
    check_positive,
    is_traced,
)

Optimizer: TypeAlias = optax.GradientTransformation | Literal["muon"]

_DEFAULT_ATTACK = functools.partial(boundary_shift, num_samples=1)
_DEFAULT_LOSS = functools.partial(
    soft_radius_loss, max_handicap=0, consistency_weight=0.7, power=0.8
)
_TARGET_LOSS = functools.partial(_DEFAULT_LOSS, power=0.5)


class RecipeFields(TypedDict, total=False):
    """The fields of a `Recipe` that `fit` takes as keywords."""

    target_radius: Numbers | Target | None
    loss: Function | None
    attack: Function | Literal["auto"] | None
    cheap_share: float
    mixup: float
    warmup: float
    num_samples: int
    optimizer: Optimizer | None
    learning_rate: float | None
    weight_decay: float | None
    augment: Augment | None
    average: float | None
    teacher: Model | None
    teacher_weight: float


@dataclasses.dataclass(frozen=True)
class Recipe(Pytree):
    """What each step of training does. Pass it to `fit`, or write a loop of your own.

    It is a pytree whose leaves are the numbers of the noise and of the target, and the arrays of a
    teacher that is an NNX module. Passed as an argument to a jitted function, a recipe with new
    values of those compiles nothing.

    Attributes:
        noise: The noise that the model will be certified with.
        steps: The number of steps of the whole training, which the schedules need. `fit` fills
            it in.
        target_radius: The radius at which to maximise certified accuracy, or a pair `(low, high)`
            between which to maximise the area under its curve, or a `Target`, as which it is kept.
            Each input's remembered soft radius then decides how far it moves and how much it
            weighs.
        loss: A function of one `TrainStep` that gives a value for each input, or those and a
            dict of figures to report. A function of `(logits, labels)`, `(logits, labels, noise)`
            or `(key, model, inputs, labels, noise)` will do too, whatever those are named. By
            default, `soft_radius_loss` with the settings that suit shifted inputs:
            `max_handicap=0`, `consistency_weight=0.7` and `power=0.8`, or 0.5 with a target.
        attack: A function of one step, or of `(key, model, inputs, labels, noise)`, that gives the
            moved inputs, such as `functools.partial(sj.attack, radius=1.0)`, or the moved noisy
            copies, `[batch, samples, ...]`. It may be None. `"auto"`
            means `boundary_shift` on one copy. It means None instead if `loss` is given, for
            segmentation, and for `Ablation` and `Bands`.
        cheap_share: The share of the steps, at the start, that only take the cross-entropy of one
            noisy copy, with no move. They cost a third of the others or less, and teach a new
            network what the classes look like. The learning rate stays at its peak during them.
        mixup: In a cheap step, each input and its label are blended with up to this share of
            another, such as 0.5 (Zhang et al., 2018). A large network then memorises less.
        warmup: The share of the other steps over which the moves grow to their full size.
        num_samples: The noisy copies of each input.
        optimizer: By default, AdamW with a warm-up and cosine decay over all the steps. `"muon"`
            is Muon (Jordan et al., 2024) on the same schedule, which is quicker to train a network
            from the start. It takes all matrices and kernels. Or any optimiser of Optax.
        learning_rate: The peak of that schedule, if not 0.004 for AdamW and 0.015 for Muon.
        weight_decay: That of either optimiser, if not 0.05 for AdamW and 0.03 for Muon.
        augment: A function of `(key, inputs)` that is applied to each batch first, such as
            `crop_and_flip`. It must keep the order of the rows, and does not see their context.
        average: The decay in each step, such as 0.999, of a running average of the weights and of
            BatchNorm's statistics. The average is then what is validated and returned.
        teacher: Any model that `certify` takes. It runs on the same noisy copies, and the KL
            divergence from its softmax is added to the loss, and reported as `distillation`.
        teacher_weight: A factor for that term.

    Examples:
        >>> from flax import nnx
        >>> recipe = sj.Recipe(sj.Gaussian(0.5), steps=100, target_radius=0.5)
        >>> state = recipe.init(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), num_inputs=50)
        >>> state.memory.shape
        (50, 2)
    """

    noise: Noise
    _: dataclasses.KW_ONLY
    steps: int | None = static_field(default=None)
    target_radius: Numbers | Target | None = None
    loss: Function | None = static_field(default=None)
    attack: Function | Literal["auto"] | None = static_field(default="auto")
    cheap_share: float = static_field(default=0.0)
    mixup: float = static_field(default=0.0)
    warmup: float = static_field(default=0.1)
    num_samples: int = static_field(default=4)
    optimizer: Optimizer | None = static_field(default=None)
    learning_rate: float | None = static_field(default=None)
    weight_decay: float | None = static_field(default=None)
    augment: Augment | None = static_field(default=None)
    average: float | None = static_field(default=None)
    teacher: Model | None = static_field(default=None)
    teacher_weight: float = static_field(default=1.0)

    def __post_init__(self) -> None:
        check_noise(self.noise)
        check_count("num_samples", self.num_samples)
        check_positive("teacher_weight", self.teacher_weight, or_zero=True)
        self._check_schedules()
        self._check_optimizer()
        self._check_moves()
        if self.target_radius is not None and not isinstance(self.target_radius, Target):
            object.__setattr__(self, "target_radius", Target(self.target_radius))

    def _check_schedules(self) -> None:
        if self.steps is not None:
            check_count("steps", self.steps)
        if not 0 <= self.warmup <= 1:
            raise ValueError(f"`warmup` is a share of the steps, from 0 to 1, not {self.warmup}.")
        if not 0 <= self.cheap_share < 1:
            raise ValueError(
                f"`cheap_share` is a share of the steps, from 0 to below 1, not {self.cheap_share}."
            )
        if not 0 <= self.mixup <= 0.5 or (self.mixup and not self.cheap_share):
            raise ValueError(
                f"`mixup` is a share from 0 to 0.5, and needs a `cheap_share`. It is {self.mixup}."
            )

    def _check_optimizer(self) -> None:
        if self.average is not None and not 0 < self.average < 1:
            raise ValueError(f"`average` is a decay such as 0.999, or None, not {self.average}.")
        if isinstance(self.optimizer, str) and self.optimizer != "muon":
            raise ValueError(
                f'`optimizer` must be of Optax, "muon" or None, not {self.optimizer!r}.'
            )
        for name in ("learning_rate", "weight_decay"):
            if getattr(self, name) is None:
                continue
            check_positive(name, getattr(self, name), or_zero=name == "weight_decay")
            if self.optimizer not in (None, "muon"):
                raise ValueError(f"Pass `{name}` or an `optimizer` that has one, not both.")

    def _check_moves(self) -> None:
        if isinstance(self.attack, str) and self.attack != "auto":
            raise ValueError(f'`attack` must be a function, "auto" or None, not {self.attack!r}.')
        if self.target_radius is None:
            return
        if not self.noise.norm:
            raise ValueError(
                f"`target_radius` moves inputs by small steps, which says nothing about "
                f"{self.noise}. Leave it out."
            )
        if self.attack != "auto":
            raise ValueError("`target_radius` moves the inputs itself. Leave out `attack`.")

    def _flatten(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        """An NNX teacher is a child, so that a compiled step sees the weights that it has now."""
        children, (names, static) = super()._flatten()
        if isinstance(self.teacher, nnx.Module) and not jax.tree_util.all_leaves([self.teacher]):
            children.append((jax.tree_util.GetAttrKey("teacher"), self.teacher))
            names = (*names, "teacher")
            static = tuple((name, value) for name, value in static if name != "teacher")
        return children, (names, static)

    @property
    def _target(self) -> Target | None:
        """`target_radius`, in the type that `__post_init__` has given it."""
        return self.target_radius if isinstance(self.target_radius, Target) else None

    @property
    def _steps(self) -> int:
        if self.steps is None:
            raise ValueError("Outside `fit`, a recipe needs `steps`, the length of the training.")
        return self.steps

    @property
    def _cheap_steps(self) -> int:
        return int(self.cheap_share * self._steps)

    @property
    def _optimizer(self) -> optax.GradientTransformationExtraArgs:
        if self.optimizer is None:
            optimizer = adamw(self._schedule, self.learning_rate, self.weight_decay)
        elif isinstance(self.optimizer, str):
            optimizer = muon(self._schedule, self.learning_rate, self.weight_decay)
        else:
            optimizer = self.optimizer
        return optax.with_extra_args_support(optimizer)

    def _schedule(self, peak: float) -> optax.Schedule:
        return schedule(peak, self._steps, self._cheap_steps)

    def _with_kernels_on_adam(self) -> "Recipe":
        """With the `"muon"` of releases before 0.4, which took only matrices."""
        optimizer = muon(self._schedule, self.learning_rate, self.weight_decay, takes_kernels=False)
        return dataclasses.replace(self, optimizer=optimizer, learning_rate=None, weight_decay=None)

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
        state = self._start(model, num_inputs, wrt)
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
    ) -> tuple[TrainState, Metrics]:
        """Trains on one batch. Compile it as `jax.jit(Recipe.step, donate_argnames="state")`.

        Args:
            key: One key. It may be the same in every step, since the step's number is folded in.
            state: From `init` or from the last step.
            inputs: Floating-point inputs, or 8-bit pixels, which are divided by 255.
            labels: Their classes, or a row of probabilities for each.
            index: Each input's position in the data set, by which a target remembers it.
            sample_weights: A factor for each input's loss.
            context: Data of each input that gets no noise, as in `certify`.

        Returns:
            The next state, and the batch's mean `loss` and `accuracy` on noisy copies.
        """
        batch = Minibatch(
            inputs=inputs,
            labels=labels,
            context=context,
            sample_weights=sample_weights,
            positions=index,
        )
        cheap = functools.partial(self._step, key, batch, is_cheap=True)
        full = functools.partial(self._step, key, batch, is_cheap=False)
        if not self._cheap_steps:
            return full(state)

        def cheap_with_all_figures(state: TrainState) -> tuple[TrainState, Metrics]:
            """Both branches must return the same names."""
            _, all_figures = jax.eval_shape(full, state)
            state, metrics = cheap(state)
            return state, optax.tree.zeros_like(all_figures) | metrics

        return jax.lax.cond(state.step < self._cheap_steps, cheap_with_all_figures, full, state)

    def _step(
        self, key: jax.Array, batch: Minibatch, state: TrainState, *, is_cheap: bool
    ) -> tuple[TrainState, Metrics]:
        """`step`, for a caller that knows which kind is due."""
        step = self._begin_step(key, batch, state, is_cheap=is_cheap)
        factors = None if batch.sample_weights is None else as_float(batch.sample_weights)
        descent = Descent(self._optimizer, self.average, self.teacher, self.teacher_weight)
        if is_cheap:
            step, loss = cheap_step(step, self.mixup, factors)
            return descent.update(state, step, factors, loss)
        if self._target is None:
            attack = self._attack_for(step.labels)
            if attack is not None:
                step = attacked(step, attack)
            return descent.update(state, step, factors, self.loss or _DEFAULT_LOSS)

        moved, target_weights, memory = self._target.step(
            step.key,
            state.memory,
            step.model,
            step.inputs,
            step.labels,
            step.noise,
            index=step.index,
            progress=step.progress,
            warmup=self.warmup,
            context=step.context,
        )
        factors = target_weights if factors is None else target_weights * factors
        step = dataclasses.replace(step, inputs=moved)
        state = state.replace(memory=memory)
        return descent.update(state, step, factors, self.loss or _TARGET_LOSS)

    def _begin_step(
        self, key: jax.Array, batch: Minibatch, state: TrainState, *, is_cheap: bool
    ) -> TrainStep:
        """The batch after any augmentation, with the step's key and its place in the schedules."""
        step_seed = fold_in(one_seed(key), state.step)
        noise_key, augment_key = as_key(fold_in(step_seed, np.arange(2, dtype=np.uint32)))
        labels = jnp.asarray(batch.labels)
        if by_pixel(labels) and (self._target is not None or self.augment is not None):
            raise ValueError(
                "With a label for each pixel, there is no `target_radius`, and no `augment`, which "
                "would move the images but not their labels. Augment both in an iterable of "
                "batches."
            )
        model = put_together(state)
        inputs = self._prepared(augment_key, in_model_order(model, batch.inputs), batch.context)
        # The warm-up and the target's schedule begin once the cheap steps have ended.
        steps_done = state.step.astype(jnp.float32) + (1 - self._cheap_steps)
        steps = self._steps - self._cheap_steps
        return TrainStep(
            key=noise_key,
            model=model,
            inputs=inputs,
            labels=labels,
            noise=self.noise,
            context=batch.context,
            num_samples=1 if is_cheap else self.num_samples,
            strength=jnp.minimum(steps_done / max(self.warmup * steps, 1), 1),
            progress=steps_done / steps,
            index=None if batch.positions is None else jnp.asarray(batch.positions),
        )

    def _prepared(self, key: jax.Array, inputs: ArrayLike, context: Context) -> jax.Array:
        """The batch as the model takes it, after any augmentation."""
        integers = self.noise.accepts_integer_inputs
        batch = scaled(jnp.asarray(inputs), integers)
        if self.augment is not None:
            check_augment(self.augment, batch, context)
            batch = self.augment(key, batch)
        return check_inputs(batch, integers=integers)

    def _start(self, model: Model, num_inputs: int | None, wrt: nnx.filterlib.Filter) -> TrainState:
        """`init`, but with the model's own frozen arrays, which must then not be donated."""
        memory = self._empty_memory(num_inputs)
        parts = take_apart(model, wrt)
        state = TrainState(
            weights=parts.weights,
            rest=parts.rest,
            moments=self._optimizer.init(parts.weights),
            average=None if self.average is None else averaged(parts.weights, parts.rest),
            memory=memory,
            frozen=None,
            step=jnp.zeros((), jnp.uint32),
            graph=parts.graph,
        )
        # A donated array may appear only once, and must not be the caller's.
        return jax.tree.map(jnp.copy, state).replace(frozen=parts.frozen)

    def _empty_memory(self, num_inputs: int | None) -> jax.Array | None:
        target = self._target
        if target is None:
            return None
        if num_inputs is not None:
            return target.init(num_inputs)
        if is_traced(target.rate) or target.rate < 1:
            raise ValueError(
                "`target_radius` remembers a radius for each input, so it needs `num_inputs`, and "
                "an `index` with each batch. `Target(radius, rate=1)` remembers nothing."
            )
        return None

    def _attack_for(self, labels: jax.Array) -> Function | None:
        """`attack`, with `"auto"` decided."""
        if not isinstance(self.attack, str):
            return self.attack
        has_small_steps = bool(self.noise.norm)  # Hidden features have no direction to move in.
        if self.loss is None and has_small_steps and not by_pixel(labels):
            return _DEFAULT_ATTACK
        return None
