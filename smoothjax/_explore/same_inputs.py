"""Refusing a run of other inputs, whose labels and outcomes would be shown as those of these.

A run keeps one fingerprint of all the inputs that it was to certify. That decides, if it can be
computed again. It cannot for a published log, or for part of a run on indices of the user's own.
The model must then give the run's answers on some of the inputs.
"""

import math

import jax
import numpy as np

from smoothjax._certification.certificate import ABSTAIN
from smoothjax._data.opening import choose_examples
from smoothjax._devices.hosts import digest, to_numpy
from smoothjax._explore.subject import Choice, Subject, ignore_progress
from smoothjax._runs.inputs import Data
from smoothjax._runs.run import Run

_MOST_ENTRIES = 2**28  # More take too long to read, as all of ImageNet's validation images would.
_INPUTS_TRIED = 32
_SAMPLES = 100
_ALPHA = 1e-4
_CURE = "Pass the inputs that `certify_dataset` got, whole and in the same order."


def check_run_is_of(run: Run, subject: Subject) -> None:
    """Raises unless the run is of the subject's inputs, whose labels are still the user's own."""
    if not isinstance(run, Run):
        raise TypeError(
            f"`run` must come from `certify_dataset` or `read_run`, not be a {type(run).__name__}."
        )
    size = len(subject.data)
    if len(run) == 0:
        raise ValueError("`run` has no rows. Leave it out, or certify some inputs first.")
    if run.index.max() >= size:
        raise _refusal(f"it has input {run.index.max():,}, and there are only {size:,}")
    labels = subject.labels[run.index]
    has_labels = labels.min() >= 0
    if has_labels and (labels != run.label).any():
        row = np.flatnonzero(labels != run.label)[0]
        raise _refusal(
            f"it gives input {run.index[row]} the label {run.label[row]}, and `labels` has "
            f"{labels[row]}"
        )

    chosen = _chosen_indices(run, size)
    if chosen is not None and len(chosen) * math.prod(subject.shape) <= _MOST_ENTRIES:
        _check_fingerprints(run, subject, chosen)
    elif run._settings is not None or not has_labels:
        # A published log is of another model, so there equal labels have to do.
        _check_answers(run, subject)


def _chosen_indices(run: Run, size: int) -> np.ndarray | None:
    """Those behind the run's fingerprint. A shard, or an unfinished run, has only some of them."""
    settings = run._settings
    if settings is None:
        return None
    count = settings.num_inputs
    guesses = [run.index, np.arange(count)]
    # These are the values of `every` that choose `count` among the inputs.
    least_step = math.ceil(size / count)
    most_step = (size - 1) // max(count - 1, 1)
    guesses += [np.arange(0, size, step) for step in range(least_step, most_step + 1)]
    for guess in guesses:
        if guess.max() < size and digest([guess]) == settings.indices:
            return guess
    return None


def _check_fingerprints(run: Run, subject: Subject, chosen: np.ndarray) -> None:
    noise = run.noise or subject.noise  # It decides whether bytes are scaled to [0, 1].
    own = subject.data
    examples, _ = choose_examples(
        own.inputs,
        own.labels,
        own.context,
        every=1,
        indices=chosen,
        integers=noise.accepts_integer_inputs,
    )
    context = jax.tree.map(to_numpy, examples.context)
    no_keys = np.zeros((0, 2), np.uint32)  # Nothing is sampled.
    data = Data(own.inputs, examples.inputs, examples.labels, context, no_keys, chosen)
    found = data.describe(chosen, noise, pooling=1)
    if found["inputs"] != run.settings["inputs"]:
        raise _refusal("their fingerprints differ")
    if found["context"] != run.settings.get("context"):
        raise ValueError("`run` is of these inputs with another `context`. Pass the run's own.")


def _check_answers(run: Run, subject: Subject) -> None:
    """Tries inputs from the half with the larger radii, where even another model would agree."""
    certified = np.flatnonzero(run.prediction != ABSTAIN)
    if not len(certified) and subject.labels.min() < 0:
        raise ValueError("Nothing in `run` shows which inputs it is of. Pass their `labels` too.")
    stronger = certified[np.argsort(-run.radius[certified])][: (len(certified) + 1) // 2]
    for row in stronger[:: len(stronger) // _INPUTS_TRIED + 1]:
        index = int(run.index[row])
        answer = subject.verdict(Choice(index, 1, _SAMPLES, _ALPHA), ignore_progress).answer
        if answer not in (ABSTAIN, run.prediction[row]):
            raise ValueError(
                f"`run` is of other inputs, or of another model: it certifies input {index} as "
                f"class {run.prediction[row]}, but this model answers {answer}. {_CURE} For a "
                "published log, pass `labels` too."
            )


def _refusal(evidence: str) -> ValueError:
    return ValueError(f"`run` is of other inputs than these: {evidence}. {_CURE}")
