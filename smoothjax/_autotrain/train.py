"""`train`, for those who give only data and noise.

It builds a network for the data, or copies the one that it is given. From there it takes the same
steps as `smoothjax train`, which are in `setting_up.py`, and calls `fit`.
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

from smoothjax._autotrain.architectures import architecture_of, build_network
from smoothjax._autotrain.picking import architecture_for
from smoothjax._autotrain.setting_up import options_for, trainable_copy
from smoothjax._cascades.cascade import Cascade
from smoothjax._data.admitting import check_pixel_range
from smoothjax._data.intake import Intake, has_room_for_intake, intake_of, measured
from smoothjax._data.labelled import DataLike, Examples, scaled
from smoothjax._data.matching import for_training
from smoothjax._data.suiting import check_suited, parts_of_context
from smoothjax._devices.layout import Layout
from smoothjax._files.atomic import PathLike
from smoothjax._noise.base import Noise, check_noise
from smoothjax._sampling.keys import as_key, fold_in, one_seed
from smoothjax._training.best import Criterion
from smoothjax._training.fit import fit
from smoothjax._training.loop import OnStep
from smoothjax._training.recipe import RecipeFields
from smoothjax._training.trainer import try_model
from smoothjax._validation import Context, check_positive, is_channels_first, is_soft

_FIRST_WEIGHTS = np.uint32(2**32 - 1)  # Folded into the key, which `fit` gets as it is.
_SAMPLE = 16  # Inputs by which the scale of images is judged.


def train(
    key: jax.Array,
    inputs: ArrayLike,
    labels: ArrayLike,
    noise: Noise,
    *,
    model: nnx.Module | Cascade | None = None,
    context: Context = None,
    effort: float = 1.0,
    epochs: int | None = None,
    batch_size: int | None = None,
    wrt: nnx.filterlib.Filter = nnx.Param,
    sample_weights: ArrayLike | None = None,
    validation: DataLike | None = None,
    validation_samples: int = 2000,
    validation_budget: int | None = None,
    keep_best: bool | Criterion = False,
    patience: int | None = None,
    mesh: Mesh | None = None,
    state_path: PathLike | None = None,
    on_step: OnStep | None = None,
    on_epoch: Callable[[nnx.Module, dict[str, float]], None] | None = None,
    progress: bool = True,
    **fields: Unpack[RecipeFields],
) -> nnx.Module:
    """Picks a network and a recipe that suit the data, says which, and trains with `fit`.

    It is what `smoothjax train` does. Tables and tiny images get an `MLP` and the defaults of
    `fit`. Small grey images get a `BandNet`. All other images get a `DeepNet`, or on a CPU the
    quicker `FastNet` if the noise hides their detail. Those three train with Muon for the average
    certified radius. Images are mirrored or shifted only if a quick trial finds that the classes
    stay distinct. Data that are too large to be certified under the noise are refused before
    training. A long training soon says how long it will take.

    Args:
        key: One key, for the first weights and for `fit`.
        inputs: An array with a leading batch axis, or the `inputs` of `image_folder` or
            `read_table`. Images have their channels last. In a DataFrame, columns of words and
            those of the type `category` are categorical, and the model remembers their categories.
        labels: The class of each input, as an index or a row of probabilities.
        noise: The noise that the model will be certified with. A categorical column needs a sigma
            of 0, which `sj.Gaussian(share * table.spread)` gives it.
        model: A model to start from, which is left unchanged. A pretrained ResNet, ViT or DINOv2,
            such as `from_transformers(name, num_classes=...)`, gets a recipe for fine-tuning. A
            bundled network gets the recipe above, and any other the defaults of `fit`. Of a
            cascade, the last stage is trained.
        context: Numbers of each input that get no noise, as in `certify`. The network is then an
            `MLP`, also for images, and must be certified with such a context.
        effort: Trades time for quality. The training takes about this many times as long, with more
            epochs and, from 3 and from 16 on, a larger `DeepNet`. It may be below 1.
        epochs: The passes over the inputs. By default, what suits the network and the data.
        batch_size: The inputs in a step, with a default like that of `epochs`.
        wrt: An NNX filter for the parameters to train.
        sample_weights: A factor for each input's loss.
        validation: Held-out data to certify after each epoch, such as `(inputs, labels)`.
        validation_samples: The noisy copies of each held-out input.
        validation_budget: As for `fit`, to validate with `estimate`.
        keep_best: Whether to return the epoch that did best on `validation`, as in `fit`.
        patience: Stops after so many epochs without a new best, and returns the best.
        mesh: Devices to split each batch between.
        state_path: A file that holds the state after each epoch. The same call resumes from it.
        on_step: Called for each step with its metrics, as in `fit`.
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
    check_positive("effort", effort)
    if labels is None or not hasattr(inputs, "shape"):
        raise TypeError("`train` takes an array and its labels. For other data, use `fit`.")

    def say(text: str) -> None:
        if progress:
            tqdm.write(text)

    start = None if model is None else trainable_copy(model, "`model`", say)
    inputs = for_training(start, inputs)
    check_suited(start, inputs, noise, context)
    data = Examples.of(inputs, labels, context, integers=noise.accepts_integer_inputs)
    top_classes, num_classes = _classes_of(data)
    intake = dataclasses.replace(measured(inputs), context=parts_of_context(context))
    if start is None:
        name = "mlp"
        if context is None:
            name = architecture_for(
                data.inputs, noise, effort=effort, state_path=state_path, mesh=mesh
            )
        network = _new_network(key, name, data, num_classes, intake, noise)
    else:
        name = architecture_of(start)
        network = start
        _check_suits_data(start, data, intake, noise, mesh)
        intake = dataclasses.replace(intake, classes=intake.classes or intake_of(start).classes)

    given: dict[str, Any] = {"state_path": state_path, "mesh": mesh, **fields}
    if epochs is not None:
        given["epochs"] = epochs
    if batch_size is not None:
        given["batch_size"] = batch_size
    chosen = options_for(
        network,
        name,
        data.inputs,
        top_classes,
        intake,
        noise,
        given,
        say,
        effort=effort,
        is_new=start is None,
    )

    trained = fit(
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
        keep_best=keep_best,
        patience=patience,
        on_step=on_step,
        on_epoch=on_epoch,
        progress=progress,
        **chosen,
    )
    if has_room_for_intake(trained):
        trained.intake = intake  # type: ignore[attr-defined]
    return trained


def _new_network(
    key: jax.Array, name: str, data: Examples, num_classes: int, intake: Intake, noise: Noise
) -> nnx.Module:
    if name != "mlp" and is_channels_first(data.inputs.shape):
        raise ValueError("Images must have their channels last. Use `np.moveaxis(inputs, 1, -1)`.")
    rngs = nnx.Rngs(as_key(fold_in(one_seed(key), _FIRST_WEIGHTS)))
    network = build_network(
        name, data.inputs, num_classes, noise, rngs, intake=intake, context=data.context
    )
    if intake.context:  # So that the context of `validation` is held to the same names.
        network.intake = Intake(context=intake.context)  # type: ignore[attr-defined]
    return network


def _check_suits_data(
    model: nnx.Module, data: Examples, intake: Intake, noise: Noise, mesh: Mesh | None
) -> None:
    """Refuses a model to start from that is for other inputs, or for another number of classes."""
    sample = data.take(np.linspace(0, len(data) - 1, _SAMPLE).astype(int)).inputs
    check_pixel_range(model, scaled(sample, noise.accepts_integer_inputs))
    tried = try_model(model, data, noise, Layout.around(nnx.state(model), mesh))
    num_logits = tried.program.output.shape[-1]
    if isinstance(intake.classes, tuple) and len(intake.classes) != num_logits:
        count = len(intake.classes)
        raise ValueError(
            f"The data have {count} classes, but `model` has {num_logits} logits. Give it a new "
            f"head, as `sj.from_transformers(name, num_classes={count})` does. If these are some "
            "of its own classes, read the data with `like=model`."
        )


def _classes_of(data: Examples) -> tuple[np.ndarray, int]:
    """The likeliest class of each input, and the number of classes."""
    if is_soft(data.labels) and data.labels.shape[1] > 1:
        return data.labels.argmax(1), data.labels.shape[1]
    labels = data.with_class_indices().labels
    if labels.max(initial=0) < 1:
        raise ValueError("`labels` must have at least two classes.")
    return labels, int(labels.max()) + 1
