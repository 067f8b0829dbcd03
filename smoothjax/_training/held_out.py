"""Certified accuracy on held-out data, while a model trains.

The engine counts the votes for each input's label, in a phase of its own, and the usual bound turns
them into radii. The inputs are read in chunks, so they may stay on a disk. With a budget,
`estimate` gives the same figures from fewer samples, and their standard errors.
"""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from smoothjax._bounds.binomial import lower_score
from smoothjax._data.labelled import DataLike, scaled
from smoothjax._data.loaders import is_loader
from smoothjax._data.matching import in_model_order
from smoothjax._data.suiting import check_suited
from smoothjax._devices.hosts import to_numpy
from smoothjax._devices.layout import Layout
from smoothjax._estimates.estimating import estimate
from smoothjax._estimates.result import Estimate
from smoothjax._noise.bands import Bands
from smoothjax._noise.base import Noise, Shape
from smoothjax._planning.asking import ask
from smoothjax._program.modules import Model
from smoothjax._runs.inputs import NEAR_CHANCE
from smoothjax._sampling.keys import Phase, as_key, fold_in, phase_keys
from smoothjax._sampling.question import Counting, Stretches
from smoothjax._sampling.tally import Votes
from smoothjax._training.feed import describe_examples, training_examples
from smoothjax._training.recipe import Recipe
from smoothjax._training.trainer import try_model
from smoothjax._validation import Context, check_count, top_labels

_ALPHA = 0.001
_SELECTION = 20  # Samples, for an estimate. Few are enough, since the figures are only compared.
_CHUNK = 2**24  # The most entries of the inputs that are read at once.


class HeldOut:
    """Bounds the probability of each input's label. It is known, so no samples choose a class."""

    def __init__(
        self,
        data: DataLike,
        model: Model,
        num_samples: int,
        budget: int | None,
        recipe: Recipe,
        seed: np.ndarray,
        mesh: Mesh | None,
    ) -> None:
        self._noise = recipe.noise
        self._target = recipe._target
        self._integers = recipe.noise.accepts_integer_inputs
        self._seed = seed
        self._mesh = mesh
        inputs, labels, context = _as_triple(data)
        with _blamed():
            inputs = in_model_order(model, inputs)
            check_suited(model, inputs, recipe.noise, context)
            self._data = training_examples(inputs, labels, context, integers=self._integers)
        if not len(self._data):
            raise ValueError("`validation` holds no inputs.")
        self._num_samples = check_count("validation_samples", num_samples)
        self._budget = None
        if budget is not None:
            self._budget = check_count("validation_budget", budget, minimum=_SELECTION + 1)
        # Labels that come with the items are known only once those are read.
        self._items = inputs if labels is None else None

    def check(self, model: nnx.Module, layout: Layout, context: Context, logits: Shape) -> None:
        """Finds now what would otherwise end the training after its first epoch."""
        if len(logits) > 1 or isinstance(self._noise, Bands):
            raise ValueError(
                "`validation` certifies a radius for each input. For segmentation or patches, call "
                "`certify_segmentation` or `certify_patch` in `on_epoch` instead."
            )
        with _blamed():
            own = str(jax.tree.structure(self._data.context))
            theirs = str(jax.tree.structure(context))
            if own != theirs:
                raise ValueError(f"The context is {own}, but that of the training is {theirs}.")
            # Some networks take images of another size than they were trained on.
            found = try_model(model, self._data, self._noise, layout).program.output.shape[1:]
            if found != logits:
                raise ValueError(f"The logits have shape {found}, but {logits} in training.")
            data = self._data.checked(logits)
        self._data = dataclasses.replace(data, labels=top_labels(data.labels, logits[0]))
        self._logits = logits
        self._check_enough_samples()

    def _check_enough_samples(self) -> None:
        """With too few, a figure would be 0 in every epoch, and the first would be kept as best."""
        most = largest_validated_radius(self._num_samples, self._noise)
        if not most:
            raise ValueError(
                f"{self._num_samples:,} samples certify no radius. Raise `validation_samples`."
            )
        if self._target is not None:
            low, _ = np.asarray(self._target.radius)
            if most < low:
                raise ValueError(
                    f"{self._num_samples:,} samples certify at most {most:.3g}, which is below the "
                    f"target of {low:g}. Raise `validation_samples`."
                )

    def describe(self) -> dict[str, object]:
        """All that decides the figures, besides the model, its noise and the key."""
        sizes = {"samples": self._num_samples, "budget": self._budget}
        return {**sizes, **describe_examples(self._data)}

    def metrics(self, model: Model) -> dict[str, float]:
        """The figures of one epoch. All epochs use the same noise, to be comparable."""
        if self._budget is not None:
            return self._estimated_metrics(model, self._budget)
        num_chunks = min(math.prod(self._data.inputs.shape) // _CHUNK + 1, len(self._data))
        chunks = np.array_split(np.arange(len(self._data)), num_chunks)
        votes = np.concatenate([self._votes(model, rows) for rows in chunks])
        radius = _radii(votes, self._num_samples, self._noise)
        found = {"validation_accuracy": radius > 0, "validation_radius": radius}
        if self._target is not None:
            low, high = np.asarray(self._target.radius)
            if high > low:  # The share of the range at which each input is certified.
                found["validation_target"] = np.clip((radius - low) / (high - low), 0, 1)
            else:
                found["validation_target"] = (radius > 0) & (radius >= low)
        return {name: float(np.mean(values)) for name, values in found.items()}

    def _estimated_metrics(self, model: Model, budget: int) -> dict[str, float]:
        """The same figures, each with its standard error."""
        weigher = self._estimate(model, budget)._weigher
        figures = {
            "validation_accuracy": weigher.accuracies(np.zeros(1)),
            "validation_radius": weigher.radius(),
        }
        if self._target is not None:
            low, high = np.asarray(self._target.radius).tolist()
            if high > low:
                figures["validation_target"] = weigher.share_of_range(low, high)
            else:
                figures["validation_target"] = weigher.accuracies(np.array([low]))
        metrics = {}
        for name, figure in figures.items():
            metrics[name] = float(figure.values[0])
            metrics[f"{name}_error"] = float(figure.errors[0])
        return metrics

    def _estimate(self, model: Model, budget: int) -> Estimate:
        data = self._data
        with jax.set_mesh(None):
            # A model that was chosen by these figures must not meet their noise again in `certify`.
            key = as_key(phase_keys(jnp.asarray(self._seed), Phase.VALIDATE))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", NEAR_CHANCE)  # An early epoch may well be.
            return estimate(
                key,
                model,
                data.inputs if self._items is None else self._items,
                data.labels if self._items is None else None,
                self._noise,
                num_samples=self._num_samples,
                budget=budget,
                radii=None if self._target is None else np.asarray(self._target.radius),
                context=data.context,
                num_selection_samples=_SELECTION,
                alpha=_ALPHA,
                mesh=self._mesh,
                progress=False,
            )

    def _votes(self, model: Model, rows: np.ndarray) -> np.ndarray:
        """The votes for the label of each of these inputs."""
        batch = self._data.take(rows, self._logits)
        with jax.set_mesh(None):
            keys = as_key(fold_in(self._seed, rows.astype(np.uint32)))
        votes = ask(
            Counting(Stretches.of(Phase.VALIDATE, [self._num_samples]), Votes()),
            keys,
            model,
            scaled(batch.inputs, self._integers),
            self._noise,
            context=batch.context,
            batch_size=None,
            share_noise=False,
            mesh=self._mesh,
            progress=False,
        )
        return to_numpy(votes)[np.arange(len(rows)), batch.labels]


def largest_validated_radius(num_samples: int, noise: Noise) -> float:
    """That of a held-out input whose samples all vote for its label."""
    return float(_radii(np.array([num_samples]), num_samples, noise)[0])


def _as_triple(data: Any) -> tuple[Any, Any, Context]:
    """The inputs, their labels and their context. What is not given is None."""
    if isinstance(data, tuple) and len(data) == 3:
        return data
    if isinstance(data, tuple) and len(data) == 2:
        return *data, None
    if isinstance(data, tuple | list) or is_loader(data):
        raise TypeError(
            "`validation` must be a tuple (inputs, labels) or (inputs, labels, context), or a "
            "data set of items."
        )
    return data, None, None


@contextlib.contextmanager
def _blamed() -> Iterator[None]:
    """Says that an error is about the held-out data, since the training data get the same ones."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"In `validation`: {error}") from error


def _radii(votes: np.ndarray, num_samples: int, noise: Noise) -> np.ndarray:
    with jax.set_mesh(None):
        return np.asarray(_radius(votes.astype(np.int32), num_samples, noise))


@jax.jit
def _radius(votes: jax.Array, num_samples: jax.Array, noise: Noise) -> jax.Array:
    z = noise.score_from_bounds(lower_score(votes, num_samples, _ALPHA))
    return jnp.where(z > 0, noise.radius(jnp.maximum(z, 0)), 0)
