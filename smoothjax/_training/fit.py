"""A training loop for NNX and Optax, made of the public pieces."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from smoothjax._display import progress_bar
from smoothjax._noise.base import Noise, check_noise
from smoothjax._sampling.keys import as_key, fold_in, one_seed
from smoothjax._sampling.model import evaluation_copy, trace_model
from smoothjax._sampling.tuning import tuning_for
from smoothjax._storage import PathLike
from smoothjax._training.attack import boundary_shift
from smoothjax._training.losses import soft_radius_loss
from smoothjax._training.noisy import noisy_logits
from smoothjax._training.state import StateFile
from smoothjax._validation import check_batch, check_count, check_inputs, check_labels

Module = TypeVar("Module", bound=nnx.Module)
Function = Callable[..., jax.Array]

_DEFAULT_ATTACK = functools.partial(boundary_shift, num_samples=1)
_DEFAULT_LOSS = functools.partial(
    soft_radius_loss, max_handicap=0, consistency_weight=0.7, power=0.8
)


def fit(
    key: jax.Array,
    model: Module,
    inputs: ArrayLike,
    labels: ArrayLike,
    noise: Noise,
    *,
    epochs: int,
    loss: Function | None = None,
    attack: Function | Literal["auto"] | None = "auto",
    warmup: float = 0.1,
    num_samples: int = 4,
    batch_size: int | None = None,
    optimizer: optax.GradientTransformation | None = None,
    augment: Function | None = None,
    mesh: Mesh | None = None,
    state_path: PathLike | None = None,
    on_epoch: Callable[[Module, dict[str, float]], None] | None = None,
    progress: bool = True,
) -> Module:
    """Trains a copy of an NNX model for a large certified radius. Returns it in evaluation mode.

    Each step draws new noise, moves the inputs by `boundary_shift`, and descends
    `soft_radius_loss`. The same key and model give the same result. A loss that is not finite
    raises `FloatingPointError`.

    Args:
        key: One key, for the order of the inputs and for the noise.
        model: An NNX module from a batch to logits. It is left unchanged.
        inputs: Floating-point inputs with a leading batch axis. They stay on the host.
        labels: The class of each input.
        noise: The noise that the model will be certified with.
        epochs: The passes over the inputs. Each leaves out a random remainder of under one batch.
        loss: A function of `(logits, labels)` with a value for each input. If it takes `sigma`
            too, it is given the noise. By default, `soft_radius_loss` with the settings that suit
            shifted inputs: `max_handicap=0`, `consistency_weight=0.7` and `power=0.8`.
        attack: A function of `(key, model, inputs, labels, noise)` that moves the inputs, such as
            `functools.partial(sj.attack, radius=1.0)`, or None. If it takes `num_samples`, it is
            given that too. `"auto"` is `boundary_shift` on one copy, or None if `loss` is given.
        warmup: The share of the steps over which the attack grows to its full size.
        num_samples: The noisy copies of each input.
        batch_size: The inputs in a step, on all devices together. By default 128, or down to 16
            for small data sets.
        optimizer: By default, AdamW with a warm-up and cosine decay over all the steps.
        augment: A function of `(key, inputs)` that is applied to each batch first.
        mesh: Devices to split each batch between.
        state_path: A file that holds the state after each epoch. The same call resumes from it.
        on_epoch: Called after each epoch with the model and its metrics: `epoch`, `loss`, and the
            `accuracy` on the noisy copies that the loss saw.
        progress: Whether to show a progress bar.
    """
    x, y, seed = np.asarray(inputs), np.asarray(labels), one_seed(key)
    _check_data(model, x, y, noise)
    if not 0 <= warmup <= 1:
        raise ValueError(f"`warmup` is a share of the steps, from 0 to 1, not {warmup}.")
    size = _batch_size(batch_size, len(x), mesh.size if mesh else 1)
    steps, epochs = len(x) // size, check_count("epochs", epochs)
    if isinstance(attack, str):
        if attack != "auto":
            raise ValueError(f'`attack` must be a function, "auto" or None, not {attack!r}.')
        attack = _DEFAULT_ATTACK if loss is None else None
    optimizer = optimizer or _default_optimizer(steps * epochs)

    model = nnx.clone(model)
    model.train()
    graph, (weights, rest) = nnx.graphdef(model), nnx.state(model, nnx.Param, ...)
    recipe = (
        _bind(loss or _DEFAULT_LOSS, sigma=noise),
        _bind(attack, num_samples=num_samples),
        augment,
    )
    step = functools.partial(
        _step, graph, optimizer, *recipe, noise, num_samples, warmup * steps * epochs
    )
    # A flat state spares each step the flattening of Flax's containers.
    state, layout = jax.tree.flatten((weights, rest, optimizer.init(weights)))

    @functools.partial(jax.jit, compiler_options=dict(tuning_for().options))
    def flat_step(state: list, *arguments: Any) -> tuple[list, jax.Array]:
        new, metrics = step(jax.tree.unflatten(layout, state), *arguments)
        return jax.tree.leaves(new), metrics

    def current() -> Module:
        trained = nnx.merge(graph, *jax.tree.unflatten(layout, state)[:2], copy=True)
        trained.eval()
        return trained

    first, file = 0, None
    if state_path is not None:
        settings = {"epochs": epochs, "batch_size": size, "num_samples": num_samples}
        recipe_text = flat_step.lower(state, seed, np.uint32(0), x[:size], y[:size]).as_text()
        file = StateFile(state_path, settings, noise, seed, x, y, state, recipe_text)
        first, state = file.restore()
    state, seed = _place((state, seed), mesh, split=False)
    with progress_bar(progress, "step", steps * epochs, steps * first) as bar:
        for epoch in range(first, epochs):
            order = np.random.default_rng([*np.asarray(seed), epoch]).permutation(len(x))
            total, behind = np.zeros(2), None
            for number, batch in enumerate(order[: steps * size].reshape(steps, size)):
                data = _place((x[batch], y[batch]), mesh, split=True)
                state, metrics = flat_step(state, seed, np.uint32(epoch * steps + number), *data)
                # Reading the metrics of the step before lets the device run ahead.
                total, behind = total + _finite(behind, epoch), metrics
                bar.update()
            mean_loss, accuracy = (total + _finite(behind, epoch)) / steps
            summary = {"epoch": epoch + 1, "loss": float(mean_loss), "accuracy": float(accuracy)}
            bar.set_postfix(summary, refresh=False)
            if file is not None:
                file.save(epoch + 1, state)
            if on_epoch is not None:
                on_epoch(current(), summary)
    state = state if mesh is None else jax.tree.map(lambda a: a.addressable_data(0), state)
    return current()


def _step(
    graph: Any,
    optimizer: optax.GradientTransformation,
    loss: Function,
    attack: Function | None,
    augment: Function | None,
    noise: Noise,
    num_samples: int,
    warmup_steps: float,
    state: tuple,
    seed: jax.Array,
    number: jax.Array,
    inputs: jax.Array,
    labels: jax.Array,
) -> tuple[tuple, jax.Array]:
    weights, rest, moments = state
    key, augment_key = as_key(fold_in(fold_in(seed, number), np.arange(2, dtype=np.uint32)))
    inputs = check_inputs(inputs if augment is None else augment(augment_key, inputs))
    if attack is not None:
        moved = attack(key, nnx.merge(graph, weights, rest, copy=True), inputs, labels, noise)
        strength = jnp.minimum((number.astype(jnp.float32) + 1) / max(warmup_steps, 1), 1)
        inputs = inputs + strength * (moved - inputs)

    def objective(weights: Any) -> tuple[jax.Array, tuple]:
        model = nnx.merge(graph, weights, rest, copy=True)
        logits = noisy_logits(key, model, inputs, noise, num_samples=num_samples)
        accuracy = jnp.mean(logits.argmax(-1) == labels[:, None])
        return loss(logits, labels).mean(), (nnx.state(model, nnx.Param, ...)[1], accuracy)

    (value, (rest, accuracy)), gradients = jax.value_and_grad(objective, has_aux=True)(weights)
    updates, moments = optax.with_extra_args_support(optimizer).update(gradients, moments, weights)
    metrics = jnp.stack([value.astype(jnp.float32), accuracy.astype(jnp.float32)])
    return (optax.apply_updates(weights, updates), rest, moments), metrics


def _check_data(model: Any, x: np.ndarray, y: np.ndarray, noise: Noise) -> None:
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"`model` must be a Flax NNX module, not {type(model).__name__}. For any other, write "
            "a step with `noisy_logits` and `soft_radius_loss`."
        )
    check_noise(noise)
    check_batch(x)
    program = trace_model(evaluation_copy(model), check_inputs(x[:1]), rows=2)
    check_labels(y, len(x), program.output.shape[1])
    if x.size and not (np.isfinite(x.min()) and np.isfinite(x.max())):
        raise ValueError("`inputs` holds NaN or infinity. Fill in or drop those rows.")


def _batch_size(asked: int | None, num_inputs: int, devices: int) -> int:
    if num_inputs < devices:
        raise ValueError(f"`inputs` must have at least {devices} rows, not {num_inputs}.")
    if asked is None:
        asked = devices * math.ceil(min(max(num_inputs // 32, 16), 128) / devices)
    if check_count("batch_size", asked) % devices:
        raise ValueError(f"`batch_size` must be a multiple of the mesh's {devices} devices.")
    return min(asked, num_inputs - num_inputs % devices)


def _default_optimizer(steps: int) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(4e-4, 4e-3, steps // 20, steps)
    return optax.adamw(schedule, weight_decay=0.05)


def _bind(function: Any, **known: Any) -> Any:
    """Passes on the arguments that the function takes, unless the caller has bound them."""
    if function is None:
        return None
    free = inspect.signature(function).parameters.keys() - getattr(function, "keywords", {}).keys()
    return functools.partial(function, **{name: known[name] for name in known.keys() & free})


def _place(tree: Any, mesh: Mesh | None, split: bool) -> Any:
    """Copies arrays to every device of the mesh, or splits their rows between the devices."""
    if mesh is None:
        return tree
    automatic = Mesh(mesh.devices.ravel(), "batch")
    spec = PartitionSpec("batch") if split else PartitionSpec()
    return jax.device_put(tree, NamedSharding(automatic, spec))


def _finite(metrics: jax.Array | None, epoch: int) -> np.ndarray:
    values = np.zeros(2) if metrics is None else np.asarray(metrics, float)
    if not np.isfinite(values[0]):
        raise FloatingPointError(
            f"The loss became {values[0]} in epoch {epoch + 1}. Lower the learning rate, clip the "
            "gradients, or normalise the inputs inside the model."
        )
    return values
