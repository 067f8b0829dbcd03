"""`train`, for those who give only data and noise.

It takes four steps: choose and build a network, check that the data can be certified, choose the
options of `fit`, and call it. `smoothjax train` takes the same ones.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Unpack

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike
from tqdm import tqdm

from smoothjax._autotrain.architectures import architecture_for, build_network
from smoothjax._autotrain.magnitudes import check_magnitudes
from smoothjax._autotrain.recipes import recipe_for
from smoothjax._data.intake import Intake, for_training, measured
from smoothjax._data.labelled import DataLike, Examples
from smoothjax._data.suiting import check_suited, parts_of_context
from smoothjax._files.atomic import PathLike
from smoothjax._noise.base import Noise, check_noise
from smoothjax._sampling.keys import as_key, fold_in, one_seed
from smoothjax._training.fit import fit
from smoothjax._training.recipe import RecipeFields
from smoothjax._training.state import began_before_0_4
from smoothjax._validation import Context, is_soft

_FIRST_WEIGHTS = np.uint32(2**32 - 1)  # Folded into the key, which `fit` gets as it is.


def train(
    key: jax.Array,
    inputs: ArrayLike,
    labels: ArrayLike,
    noise: Noise,
    *,
    context: Context = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    wrt: nnx.filterlib.Filter = nnx.Param,
    sample_weights: ArrayLike | None = None,
    validation: DataLike | None = None,
    validation_samples: int = 2000,
    validation_budget: int | None = None,
    mesh: Mesh | None = None,
    state_path: PathLike | None = None,
    on_epoch: Callable[[nnx.Module, dict[str, float]], None] | None = None,
    progress: bool = True,
    **fields: Unpack[RecipeFields],
) -> nnx.Module:
    """Picks a network and a recipe that suit the data, says which, and trains with `fit`.

    It is what `smoothjax train` does. Tables and tiny images get an `MLP` and the defaults of
    `fit`. Small grey images get a `BandNet`, and all other images a `FastNet`. Those two train with
    Muon for the average certified radius. Images are mirrored or shifted only if a quick trial
    finds that the classes stay distinct. Data that are too large to be certified under the noise
    are refused before training.

    Args:
        key: One key, for the first weights and for `fit`.
        inputs: An array with a leading batch axis, or the `inputs` of `image_folder` or
            `read_table`. Images have their channels last. In a DataFrame, columns of words and
            those of the type `category` are categorical, and the model remembers their categories.
        labels: The class of each input, as an index or a row of probabilities.
        noise: The noise that the model will be certified with. A categorical column needs a sigma
            of 0, which `sj.Gaussian(share * table.spread)` gives it.
        context: Numbers of each input that get no noise, as in `certify`. The network is then an
            `MLP`, also for images, and must be certified with such a context.
        epochs: The passes over the inputs. By default, what suits the network and the data.
        batch_size: The inputs in a step, with a default like that of `epochs`.
        wrt: An NNX filter for the parameters to train.
        sample_weights: A factor for each input's loss.
        validation: Held-out data to certify after each epoch, such as `(inputs, labels)`.
        validation_samples: The noisy copies of each held-out input.
        validation_budget: As for `fit`, to validate with `estimate`.
        mesh: Devices to split each batch between.
        state_path: A file that holds the state after each epoch. The same call resumes from it.
        on_epoch: Called after each epoch with the model and its metrics, as in `fit`.
        progress: Whether to say what was chosen, and to show a progress bar.
        **fields: Fields of the `Recipe`, which take the place of the chosen ones. For example,
            `augment=sj.crop_and_flip` moves the images without a trial, and None moves none.

    Examples:
        >>> data, noise = sj.datasets.digits(), sj.Gaussian(0.25)
        >>> model = sj.train(jax.random.key(0), *data.train, noise, epochs=1)
        Training mlp for 1 epoch.
    """
    check_noise(noise)
    if labels is None or not hasattr(inputs, "shape"):
        raise TypeError("`train` takes an array and its labels. For other data, use `fit`.")
    inputs = for_training(None, inputs)
    check_suited(None, inputs, noise, context)
    data = Examples.of(inputs, labels, context, integers=noise.accepts_integer_inputs)
    top_classes, num_classes = _classes_of(data)

    name = architecture_for(data.inputs.shape[1:], noise) if context is None else "mlp"
    if name != "mlp" and data.inputs.shape[1] in (1, 3):
        raise ValueError("Images must have their channels last. Use `np.moveaxis(inputs, 1, -1)`.")
    rngs = nnx.Rngs(as_key(fold_in(one_seed(key), _FIRST_WEIGHTS)))
    intake = dataclasses.replace(measured(inputs), context=parts_of_context(context))
    network = build_network(
        name, data.inputs, num_classes, noise, rngs, intake=intake, context=data.context
    )
    if intake.context:  # So that the context of `validation` is held to the same names.
        network.intake = Intake(context=intake.context)  # type: ignore[attr-defined]

    if not began_before_0_4(state_path):
        check_magnitudes(network, data.inputs, noise, intake.columns)

    given: dict[str, Any] = {"state_path": state_path, **fields}
    if epochs is not None:
        given["epochs"] = epochs
    if batch_size is not None:
        given["batch_size"] = batch_size
    choice = recipe_for(name, data.inputs, top_classes, noise, given)
    if progress:
        tqdm.write(choice.description)

    model = fit(
        key,
        network,
        inputs,
        labels,
        noise,
        context=context,
        wrt=wrt,
        sample_weights=sample_weights,
        validation=validation,
        validation_samples=validation_samples,
        validation_budget=validation_budget,
        mesh=mesh,
        on_epoch=on_epoch,
        progress=progress,
        **choice.options,
    )
    model.intake = intake  # type: ignore[attr-defined]
    return model


def _classes_of(data: Examples) -> tuple[np.ndarray, int]:
    """The likeliest class of each input, and the number of classes."""
    if is_soft(data.labels) and data.labels.shape[1] > 1:
        return data.labels.argmax(1), data.labels.shape[1]
    labels = data.with_class_indices().labels
    if labels.max(initial=0) < 1:
        raise ValueError("`labels` must have at least two classes.")
    return labels, int(labels.max()) + 1
