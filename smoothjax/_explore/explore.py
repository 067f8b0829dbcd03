"""The one line that opens the widget."""

from collections.abc import Sequence, Sized
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from smoothjax._data.classes import class_pairs
from smoothjax._data.intake import columns_of, in_model_order, intake_of
from smoothjax._data.labelled import DataLike, Examples, scaled
from smoothjax._explore.subject import FEWEST_SAMPLES, Subject
from smoothjax._noise.bands import Bands
from smoothjax._noise.base import Noise, check_noise
from smoothjax._program.modules import Model, evaluation_copy
from smoothjax._program.tracing import trace_model
from smoothjax._runs.run import Run
from smoothjax._validation import Context, import_extra, input_type

_MOST_LISTED = 1000  # A longer list makes a browser slow.


def explore(
    model: Model,
    inputs: DataLike,
    noise: Noise,
    *,
    labels: ArrayLike | None = None,
    classes: Sequence[str] | None = None,
    run: Run | None = None,
    context: Context = None,
    key: jax.Array | None = None,
) -> Any:
    """Opens a model in a notebook, to look at the certificate of one input at a time.

    Choose an input, the noise's scale, the number of samples and alpha. The widget shows the input
    with noisy copies, the votes with their bound, the radius beside its ceiling and against the
    scale, and the gradient of the radius. An attack of a chosen length shows where the prediction
    falls. Its figures are those of `certify(key, model, inputs[i][None], ...)`. Where no widgets
    run, it leaves a picture. It needs the `examples` extra.

    Args:
        model: As in `certify`. Open it again after changing its weights.
        inputs: Images, rows of a table or points in a plane. Up to 1,000 are listed.
        noise: The noise to start with.
        labels: Their true classes.
        classes: The names of the classes. By default, those that the model knows.
        run: A run of `certify_dataset` on these inputs. Its wrong and its weakest come first.
        context: As in `certify`.
        key: By default `jax.random.key(0)`.
    """
    check_noise(noise)
    if isinstance(noise, Bands):
        raise TypeError("`explore` shows a radius, and `Bands` certifies patches instead.")
    import_extra("ipywidgets", "examples")
    import_extra("matplotlib", "examples")
    from smoothjax._explore.widget import Explorer

    if not isinstance(inputs, Sized) or len(inputs) == 0:
        raise ValueError("`inputs` must be an array or a data set with at least one input.")
    size = len(inputs)
    inputs = in_model_order(model, inputs)
    some_labels = np.zeros(size, int) if labels is None else labels  # `Examples` must have some.
    data = Examples.of(inputs, some_labels, context, integers=noise.accepts_integer_inputs)
    _check_model_runs(model, data, noise)
    subject = Subject(
        model=model,
        data=data,
        noise=noise,
        key=jax.random.key(0) if key is None else key,
        names=_class_names(model, classes),
        columns=columns_of(inputs) or columns_of(model),
    )

    true_labels: dict[int, int] = {}
    listed = dict.fromkeys(range(min(size, _MOST_LISTED)), "")
    if run is not None:
        if len(run) == 0 or run.index.max() >= size:
            raise ValueError(f"`run` must have rows, all of them among these {size:,} inputs.")
        true_labels.update(zip(run.index.tolist(), run.label.tolist(), strict=True))
        listed = _weakest_first(run)
    if labels is not None:
        true_labels.update(enumerate(data.with_class_indices().labels.tolist()))
    return Explorer(subject, true_labels, listed)


def _check_model_runs(model: Model, data: Examples, noise: Noise) -> None:
    """Traces the model on the shape of all the inputs, which names a mistake in the call."""
    first = scaled(data.take(np.zeros(1, int)).inputs, noise.accepts_integer_inputs)
    inputs = jax.ShapeDtypeStruct(data.inputs.shape, input_type(first.dtype))
    trace_model(evaluation_copy(model), inputs, FEWEST_SAMPLES, data.context)


def _class_names(model: Model, classes: Sequence[str] | None) -> dict[int, str]:
    """The name of each label. If several names have one label, it is the first."""
    known = intake_of(model).classes if classes is None else tuple(classes)
    names: dict[int, str] = {}
    for name, label in class_pairs(known or ()):
        names.setdefault(label, str(name))
    return names


def _weakest_first(run: Run) -> dict[int, str]:
    """The wrong answers from the most confident down, then abstentions, then the rest upwards."""
    signed_radius = np.where(run.correct, run.radius, -run.radius)
    order = np.argsort(signed_radius, kind="stable")
    words = np.select([run.correct, run.prediction < 0], ["right", "abstained"], "wrong")
    return {int(run.index[row]): str(words[row]) for row in order[:_MOST_LISTED]}
