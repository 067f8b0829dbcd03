"""The one line that opens the widget."""

import dataclasses
from collections.abc import Sequence, Sized
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import ArrayLike

from smoothjax._data.classes import names_by_label
from smoothjax._data.intake import columns_of, intake_of
from smoothjax._data.labelled import DataLike, Examples, scaled
from smoothjax._data.large_values import check_clean_values
from smoothjax._data.matching import in_model_order
from smoothjax._data.suiting import check_suited
from smoothjax._explore.same_inputs import check_run_is_of
from smoothjax._explore.subject import SMALL_BATCH, Subject
from smoothjax._functions.own_labels import as_class_indices
from smoothjax._noise.bands import Bands
from smoothjax._noise.base import Noise, check_noise
from smoothjax._program.foreign import may_take_float64, refuse_estimator
from smoothjax._program.modules import Model, evaluation_copy
from smoothjax._program.program import Program
from smoothjax._program.tracing import trace_model
from smoothjax._runs.run import Run
from smoothjax._sampling.tally import Votes
from smoothjax._validation import Context, import_extra, input_type


def explore(
    model: Model,
    inputs: DataLike,
    noise: Noise,
    *,
    labels: ArrayLike | None = None,
    classes: Sequence[str] | None = None,
    run: Run | None = None,
    compare: Model | None = None,
    compare_noise: Noise | None = None,
    index: int | None = None,
    num_samples: int = 1000,
    alpha: float = 0.001,
    attack: float | Literal["shortest"] = 0,
    context: Context = None,
    key: jax.Array | None = None,
) -> Any:
    """Opens a model in a notebook, to look at the certificate of one input at a time.

    Choose an input, the noise's scale, the number of samples and alpha. The widget shows the input,
    the votes with their bound, the gradient of the radius, and the radius against the scale. It
    can attack the input, and search for the shortest attack that changes the answer. Its figures
    are those of `certify(key, model, inputs[i][None], ...)`. A saved notebook keeps a picture of
    its last state. It needs the `examples` extra.

    Args:
        model: As in `certify`. Open it again after changing its weights.
        inputs: Images, rows of a table or points in a plane.
        noise: The noise to start with.
        labels: Their true classes.
        classes: The names of the classes. By default, those that the model knows.
        run: A run of `certify_dataset` on these inputs. Its wrong and its weakest come first, and
            the inputs can be filtered by its outcomes and radii. One of other inputs is refused.
            A published log says nothing of its inputs, so only its labels are compared with yours.
        compare: A second model, which is shown beside the first.
        compare_noise: The noise of the second model, if it has its own. The control of the scale
            then changes both in proportion.
        index: The input to start with.
        num_samples: The samples to start with.
        alpha: The alpha to start with.
        attack: The attack to start with: its length in certified radii, or `"shortest"`.
        context: As in `certify`.
        key: By default `jax.random.key(0)`.

    Returns:
        The widget. `choose(index=, sigma=, num_samples=, alpha=, attack=)` sets any of its
            controls. `result()` returns what it shows, as an `Exploration`, and
            `result(second=True)` does so for `compare`.
    """
    import_extra("ipywidgets", "examples")
    import_extra("matplotlib", "examples")
    from smoothjax._explore.widget import Explorer

    if not isinstance(inputs, Sized) or len(inputs) == 0:
        raise ValueError("`inputs` must be an array or a data set with at least one input.")
    if compare is None and compare_noise is not None:
        raise ValueError("`compare_noise` is the noise of a second model. Pass that as `compare`.")
    refuse_estimator(model)  # Before its labels get an error of their own.
    labels = as_class_indices(model, inputs, labels)

    def subject_of(model: Model, noise: Noise) -> Subject:
        _check_has_radius(noise)
        own_inputs: Any = in_model_order(model, inputs)
        check_suited(model, own_inputs, noise, context)
        size = len(own_inputs)
        some_labels = np.zeros(size, int) if labels is None else labels  # `Examples` needs some.
        data = Examples.of(own_inputs, some_labels, context, integers=noise.accepts_integer_inputs)
        program = _traced(model, data, noise)
        # A table's single rows are plain arrays, which no longer show that they were rounded.
        if may_take_float64([program]) and columns_of(own_inputs):
            check_clean_values(model, own_inputs, noise)
        data = data.with_class_indices(program.output.shape[-1])
        return Subject(
            model=model,
            data=data,
            noise=noise,
            key=jax.random.key(0) if key is None else key,
            labels=np.full(size, -1) if labels is None else data.labels,
            names=_class_names(model, classes),
            columns=columns_of(own_inputs) or columns_of(model),
            categories=intake_of(model).categories or intake_of(own_inputs).categories,
        )

    subjects = [subject_of(model, noise)]
    if compare is not None:
        second = subject_of(compare, noise if compare_noise is None else compare_noise)
        subjects = _with_shared_names(subjects[0], second)
    if run is not None:
        check_run_is_of(run, subjects[0])
        known = subjects[0].labels.copy()
        known[run.index] = run.label
        subjects = [dataclasses.replace(subject, labels=known) for subject in subjects]
    return Explorer(subjects, run, index=index, num_samples=num_samples, alpha=alpha, attack=attack)


def _check_has_radius(noise: Noise) -> None:
    check_noise(noise)
    if isinstance(noise, Bands):
        raise TypeError("`explore` shows a radius, and `Bands` certifies patches instead.")


def _traced(model: Model, data: Examples, noise: Noise) -> Program:
    """Traces the model on the shape of all the inputs, which names a mistake in the call."""
    first = scaled(data.take(np.zeros(1, int)).inputs, noise.accepts_integer_inputs)
    inputs = jax.ShapeDtypeStruct(data.inputs.shape, input_type(first.dtype))
    return trace_model(evaluation_copy(model), inputs, SMALL_BATCH, data.context, Votes().check)


def _with_shared_names(first: Subject, second: Subject) -> list[Subject]:
    """One label must be one class to both models, since they are judged by the same labels."""
    for label in first.names.keys() & second.names.keys():
        if first.names[label] != second.names[label]:
            raise ValueError(
                f"Label {label} is {first.names[label]!r} to `model`, but {second.names[label]!r} "
                "to `compare`. If only the names differ, give them to both with `classes`."
            )
    names = {**first.names, **second.names}
    return [dataclasses.replace(subject, names=names) for subject in (first, second)]


def _class_names(model: Model, classes: Sequence[str] | None) -> dict[int, str]:
    """The caller's names, or else the model's."""
    known = intake_of(model).classes if classes is None else tuple(map(str, classes))
    return names_by_label(known or ())
