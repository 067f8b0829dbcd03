"""What `smoothjax train` makes of its data before it trains.

The data are read either for a new network, which takes its shape and classes from them, or for a
loaded one, which dictates both. Weights and held-out inputs are added afterwards.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from smoothjax._autotrain.architectures import architecture_of
from smoothjax._cli import naming, sources
from smoothjax._cli.channels import arrange_for, channels_last, note_channels_first
from smoothjax._cli.sources import Inputs, Source
from smoothjax._data.classes import SORTED, Classes, count_logits
from smoothjax._data.intake import Intake, intake_of, measured
from smoothjax._data.loaders import is_loader
from smoothjax._data.matching import in_model_order
from smoothjax._noise.base import Noise
from smoothjax._validation import check_batch, check_labels, is_channels_first
from smoothjax.datasets._images import Images
from smoothjax.datasets._standard import NAMED_CLASSES

Choose = Callable[[Any, Noise], str]  # The name of a network for these inputs and this noise.
_MANY_CLASSES = 100_000  # Beyond this, the labels must show that they are classes.


@dataclasses.dataclass(frozen=True)
class TrainingData:
    """The arguments of `fit` that hold data, and what the checkpoint keeps of them.

    Attributes:
        labels: None for what a factory returned, which holds its own.
    """

    inputs: Any
    labels: np.ndarray | None
    sample_weights: np.ndarray | None = None
    validation: tuple[Inputs, np.ndarray] | None = None
    intake: Intake = dataclasses.field(default_factory=Intake)
    num_logits: int = 0
    architecture: str = ""


def read_examples(
    source: Source, architecture: str | Choose | None, noise: Noise, like: object = None
) -> TrainingData:
    """Reads `--data` for a bundled `architecture`, or with None for one's own network.

    Args:
        like: It says how images are read, but has no classes.
    """
    if naming.is_factory(source.name):
        return _from_factory(source, architecture, noise)
    given_classes = source.options.get("classes")
    if given_classes == SORTED:
        given_classes = None
    if source.has_subfolders:  # Any order is right, since the checkpoint keeps the names.
        source = source.with_classes(SORTED)
    inputs, labels = sources.load_data(source, "train", noise, like)
    if callable(architecture):
        architecture = architecture(inputs, noise)
    if architecture is None:
        note_channels_first(source, inputs)
    elif architecture != "mlp" and is_channels_first(inputs.shape):
        inputs = channels_last(source, inputs)
    _check_trainable(source, inputs, labels, noise)

    intake = measured(inputs)
    classes = intake.classes
    num_logits = int(labels.max()) + 1
    if given_classes is not None:
        classes = given_classes
        num_logits = count_logits(given_classes)
    elif source.name in NAMED_CLASSES:
        classes = NAMED_CLASSES[source.name]
    elif isinstance(classes, tuple):  # Empty folders at the end get no logit.
        classes = classes[:num_logits]
    if architecture is not None:
        check_not_ids(labels, num_logits, given_classes or ())
    return TrainingData(
        inputs,
        labels,
        intake=dataclasses.replace(intake, classes=classes),
        num_logits=num_logits,
        architecture=architecture or "",
    )


def _from_factory(source: Source, architecture: str | Choose | None, noise: Noise) -> TrainingData:
    if architecture is not None:
        raise ValueError("--data module:factory needs a network of your own, with --model.")
    return TrainingData(sources.data_from_factory(source, noise, None), None)


def _check_trainable(source: Source, inputs: Inputs, labels: np.ndarray, noise: Noise) -> None:
    if not isinstance(inputs, Images):
        check_batch(inputs, integers=noise.accepts_integer_inputs)
    check_labels(labels, len(inputs))
    if len(np.unique(labels)) < 2:
        raise ValueError(f"--data {source} must have inputs of at least two classes.")


def examples_for(network: Any, source: Source, noise: Noise) -> TrainingData:
    """Reads `--data` as a loaded network reads its inputs, and with its classes."""
    inputs, labels = sources.load_data(source, "train", noise, network)
    known = intake_of(network)
    # It learns the titles of this table instead, unless its codes depend on its own columns.
    if source.as_is and known.columns and not known.categories:
        network.intake = known.without_columns()
    inputs = arrange_for(network, source, in_model_order(network, inputs))
    intake = measured(inputs)
    intake = dataclasses.replace(intake, classes=intake_of(network).classes or intake.classes)
    return TrainingData(inputs, labels, intake=intake, architecture=architecture_of(network))


def with_weights(data: TrainingData, path: Path) -> TrainingData:
    """Adds `--sample-weights`."""
    if is_loader(data.inputs):
        raise ValueError(
            '--sample-weights cannot follow a loader. Put "sample_weights" in its batches.'
        )
    try:
        weights = np.load(path, allow_pickle=False)
    except (EOFError, ValueError) as error:
        raise ValueError(f"--sample-weights {path} is no .npy file of numbers: {error}") from error
    if not isinstance(weights, np.ndarray) or weights.shape != (len(data.inputs),):
        raise ValueError(
            f"--sample-weights {path} must be an .npy file with a number for each of the "
            f"{len(data.inputs):,} inputs."
        )
    return dataclasses.replace(data, sample_weights=weights)


def hold_out(data: TrainingData, count: int) -> TrainingData:
    """Sets random inputs aside. They are the same for every `--seed`, so that runs compare."""
    if data.labels is None:
        raise ValueError("--hold-out needs a named data set, a file or a folder.")
    if count >= len(data.labels):
        raise ValueError(f"--hold-out must be below the {len(data.labels):,} inputs of --data.")
    order = np.random.default_rng(0).permutation(len(data.labels))
    held = np.sort(order[:count])
    kept = np.sort(order[count:])
    return dataclasses.replace(
        data,
        inputs=_rows(data.inputs, kept),
        labels=data.labels[kept],
        sample_weights=None if data.sample_weights is None else data.sample_weights[kept],
        validation=(_rows(data.inputs, held), data.labels[held]),
    )


def check_not_ids(labels: np.ndarray, num_logits: int, named: Classes) -> None:
    """Refuses a huge last layer, most of whose classes have no name and under two inputs."""
    _, counts = np.unique(labels, return_counts=True)
    num_repeated = int(np.count_nonzero(counts > 1))
    num_named = len(set(named.values() if isinstance(named, dict) else named))
    if num_logits > max(_MANY_CLASSES, 2 * max(num_repeated, num_named)):
        raise ValueError(
            f"The labels look like ID numbers: they ask for {num_logits:,} classes, of which most "
            f"have under two inputs. The limit for such labels is {_MANY_CLASSES:,} classes. "
            "Number the classes from 0, as `np.unique(labels, return_inverse=True)[1]` does, or "
            "build the network yourself for `smoothjax.fit`."
        )


def _rows(inputs: Inputs, rows: np.ndarray) -> Inputs:
    """Images that are read on demand stay so."""
    if not isinstance(inputs, Images):
        return inputs[rows]
    shape = (len(rows), *inputs.shape[1:])
    return dataclasses.replace(inputs, _read=lambda some: inputs._read(rows[some]), shape=shape)
