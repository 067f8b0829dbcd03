"""What `smoothjax train` makes of its data before it trains."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from smoothjax._cli import options, sources
from smoothjax._cli.sources import Inputs, is_channels_first, move_channels, note_channels_first
from smoothjax._data.classes import Classes, count_logits, label_map
from smoothjax._data.loaders import is_loader
from smoothjax._noise.base import Noise
from smoothjax._validation import check_batch, check_labels
from smoothjax.datasets._images import Images

_MANY_CLASSES = 100_000  # Beyond this, the labels must show that they are classes.


@dataclasses.dataclass(frozen=True)
class TrainingData:
    """The arguments of `fit` that hold data, and the classes for the checkpoint.

    Attributes:
        labels: None for what a factory returned, which holds its own.
    """

    inputs: Any
    labels: np.ndarray | None
    sample_weights: np.ndarray | None = None
    validation: tuple[Inputs, np.ndarray] | None = None
    classes: Classes | None = None
    num_logits: int = 0


def read_examples(
    data: str,
    data_dir: str | None,
    reading: dict[str, Any],
    architecture: str | None,
    noise: Noise,
    axis_given: bool,
) -> TrainingData:
    """Reads `--data` for a bundled `architecture`, or with None for the user's own network."""
    if sources.names_factory(data):
        if architecture is not None:
            raise ValueError("--data module:factory needs a network of your own, with --model.")
        return TrainingData(options.call_factory("--data", data, "a data set"), None)
    inputs, labels = sources.load_data(data, data_dir, reading, "train", noise)
    if architecture is None:
        note_channels_first(data, inputs)
    elif architecture != "mlp" and is_channels_first(inputs):
        inputs = move_channels(data, inputs, 1, 3, axis_given)
    if not isinstance(inputs, Images):
        check_batch(inputs, integers=noise.accepts_integer_inputs)
    check_labels(labels, len(inputs))
    if len(np.unique(labels)) < 2:
        raise ValueError(f"--data {data} must have inputs of at least two classes.")
    classes, num_logits = getattr(inputs, "classes", None), int(labels.max()) + 1
    if "classes" in reading:
        num_logits = count_logits(reading["classes"])
    elif classes is not None:
        classes = classes[:num_logits]  # Empty folders at the end get no logit.
    if architecture is not None:
        check_not_ids(labels, num_logits, reading.get("classes", ()))
    return TrainingData(inputs, labels, classes=classes, num_logits=num_logits)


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
        raise ValueError("--hold-out needs a named data set, an .npz file or a folder.")
    if count >= len(data.labels):
        raise ValueError(f"--hold-out must be below the {len(data.labels):,} inputs of --data.")
    order = np.random.default_rng(0).permutation(len(data.labels))
    held, kept = np.sort(order[:count]), np.sort(order[count:])
    return dataclasses.replace(
        data,
        inputs=_rows(data.inputs, kept),
        labels=data.labels[kept],
        sample_weights=None if data.sample_weights is None else data.sample_weights[kept],
        validation=(_rows(data.inputs, held), data.labels[held]),
    )


def check_not_ids(labels: np.ndarray, num_logits: int, named: Classes) -> None:
    """Refuses a huge last layer, most of whose classes have no name and under two inputs."""
    repeated = np.count_nonzero(np.unique(labels, return_counts=True)[1] > 1)
    real = max(int(repeated), len(set(label_map(named).values())))
    if num_logits > max(_MANY_CLASSES, 2 * real):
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
