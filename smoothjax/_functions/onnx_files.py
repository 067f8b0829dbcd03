"""An ONNX file, which ONNX Runtime runs on the CPU.

The graph is read first. It says what the model takes and gives, and shows two faults that no audit
is sure to find: a NaN among the weights, and a scale that is taken from the whole batch.
"""

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from smoothjax._data.classes import some_names
from smoothjax._data.intake import Intake
from smoothjax._functions.adapter import Adapter, as_votes, refuse_context
from smoothjax._validation import Context, import_extra

Axes = tuple[int | None, ...]  # None stands for any size.

_FLOATS = ("tensor(float)", "tensor(double)", "tensor(float16)")
_LABELS = ("tensor(int64)", "tensor(string)")
_KEEPING_LABELS = ("Cast", "Identity", "Reshape")
_CLASS_LISTS = ("classlabels_ints", "classlabels_int64s", "classlabels_strings")


@dataclasses.dataclass(frozen=True, eq=False)
class OnnxAdapter(Adapter):
    """The method `run` of a session.

    Attributes:
        input_axes: As the file declares them. They are empty if it does not.
        classes: If there are any, the output is one of them for each row.
    """

    input_name: str
    input_axes: Axes
    input_type: np.dtype
    output_name: str
    classes: tuple[int | str, ...]
    weights_digest: bytes

    @classmethod
    def of(cls, path: Path, output: str | None) -> Self:
        onnx = import_extra("onnx", "onnx")
        session = _session(path)
        graph = onnx.load(path, format="protobuf").graph
        _check_graph(graph, path)

        declared = _only_input(session.get_inputs(), path)
        (entry,) = (each for each in graph.input if each.name == declared.name)
        chosen = _chosen_output(graph, session.get_outputs(), output, path)
        return cls(
            function=session.run,
            input_name=declared.name,
            input_axes=tuple(size if isinstance(size, int) else None for size in declared.shape),
            input_type=onnx.helper.tensor_dtype_to_np_dtype(entry.type.tensor_type.elem_type),
            output_name=chosen.name,
            classes=_classes_in(graph, chosen),
            weights_digest=_graph_digest(graph, chosen.name),
        )

    def outputs(self, batch: np.ndarray, context: Context) -> Any:
        refuse_context(context)
        if batch.dtype.kind == "f" and self.input_type.kind != "f":
            raise TypeError(
                f"The ONNX model takes {self.input_type}, but noisy inputs are floats. Export it "
                "with an input of floats."
            )
        moves_channels = self._wants_channels_first(batch.shape[1:])
        if moves_channels:
            batch = np.moveaxis(batch, 3, 1)
        values = self._run_in_pieces(np.ascontiguousarray(batch, self.input_type))
        if self.classes:
            return as_votes(values, self.classes)
        if moves_channels and values.ndim == 4:  # The logits of each pixel.
            return np.moveaxis(values, 1, 3)
        return values

    def _wants_channels_first(self, shape: tuple[int, ...]) -> bool:
        """Whether images fit the declared axes only once their channels are moved to the front."""
        if len(shape) != 3 or len(self.input_axes) != 4:
            return False
        height, width, channels = shape
        declared = self.input_axes[1:]
        return not _fits(shape, declared) and _fits((channels, height, width), declared)

    def _run_in_pieces(self, batch: np.ndarray) -> np.ndarray:
        """An exporter fixes the size of a batch unless it is told otherwise."""
        size = self.input_axes[0] if self.input_axes else None
        if not size:
            return self._run(batch)
        pieces = []
        for first in range(0, len(batch), size):
            rows = batch[first : first + size]
            filled = np.resize(rows, (size, *rows.shape[1:]))
            pieces.append(self._run(filled)[: len(rows)])
        return np.concatenate(pieces)

    def _run(self, batch: np.ndarray) -> np.ndarray:
        (values,) = self.function([self.output_name], {self.input_name: batch})
        if self.classes and values.shape == (1, len(batch)):  # Some converters give one line.
            return values[0]
        if values.shape[:1] != batch.shape[:1]:
            raise ValueError(
                f"The ONNX model must return a row for each row of the batch, but for "
                f"{len(batch):,} rows its {self.output_name!r} has shape {values.shape}."
            )
        return values

    def known_row_shape(self) -> tuple[int, ...] | None:
        return (len(self.classes),) if self.classes else None

    def intake(self) -> Intake:
        return Intake(classes=tuple(map(str, self.classes)) or None)

    def digest(self) -> bytes:
        return self.weights_digest

    def rounds_its_inputs(self) -> bool:
        return self.input_type != np.float64


def _session(path: Path) -> Any:
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    # Threads that spin between two calls would take the cores on which XLA draws the noise.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # Its errors share no other base class.
        raise ValueError(f"ONNX Runtime cannot open {path}. {error}") from error


def _only_input(inputs: Sequence[Any], path: Path) -> Any:
    if len(inputs) != 1 or not inputs[0].type.startswith("tensor("):
        names = some_names([each.name for each in inputs])
        raise ValueError(
            f"{path} must take one array, but its inputs are {names}. Run its `InferenceSession` "
            "in a function, and pass that to `sj.from_function`."
        )
    return inputs[0]


def _chosen_output(graph: Any, outputs: Sequence[Any], name: str | None, path: Path) -> Any:
    """The named output, a classifier's own answer, or the only array of floats."""
    arrays = [each for each in outputs if each.type.startswith("tensor(")]
    labels = [each for each in arrays if _classes_in(graph, each)]
    floats = [each for each in arrays if each.type in _FLOATS]
    candidates = labels or floats
    if name is not None:
        candidates = [each for each in arrays if each.name == name]
    if len(candidates) == 1:
        return candidates[0]
    raise ValueError(
        f"The arrays that {path} returns are {[each.name for each in arrays]}. Name the one with "
        "the scores, as `output=` of `sj.from_function`."
    )


def _classes_in(graph: Any, output: Any) -> tuple[int | str, ...]:
    """The labels that an output may hold, or none if it is no classifier's answer.

    Only the step that makes the label counts, since the members of an ensemble list other classes.
    """
    from onnx.numpy_helper import to_array

    if output.type not in _LABELS:
        return ()
    makers = {name: node for node in graph.node for name in node.output}
    maker = makers.get(output.name)
    while maker is not None and maker.op_type in _KEEPING_LABELS:
        maker = makers.get(maker.input[0])
    if maker is None:
        return ()

    weights = {weight.name: weight for weight in graph.initializer}
    if maker.op_type == "ArrayFeatureExtractor" and maker.input[0] in weights:  # It looks them up.
        kind = str if output.type == "tensor(string)" else int
        return tuple(dict.fromkeys(map(kind, to_array(weights[maker.input[0]]).flat)))
    # A `ZipMap` gives each score the name of its class.
    naming = [node for node in graph.node if node.op_type == "ZipMap"]
    return _listed_classes([maker, *naming])


def _listed_classes(nodes: Sequence[Any]) -> tuple[int | str, ...]:
    """Those of the first step that lists any."""
    for node in nodes:
        for attribute in node.attribute:
            if attribute.name in _CLASS_LISTS and (attribute.ints or attribute.strings):
                return tuple(attribute.ints) or tuple(name.decode() for name in attribute.strings)
    return ()


def _check_graph(graph: Any, path: Path) -> None:
    from onnx.numpy_helper import to_array

    for inner in _graphs(graph):
        if any(node.op_type.startswith("DynamicQuantize") for node in inner.node):
            raise ValueError(
                f"{path} is quantised dynamically: it takes one scale from the whole batch, so "
                "each row depends on the others and no certificate would be true. Use static "
                "quantisation, or quantise only the weights."
            )
        for weight in inner.initializer:
            array = to_array(weight)
            # A ReLU may turn it into 0, and the model would then seem constant.
            if array.ndim and array.dtype.kind == "f" and np.isnan(array).any():
                raise ValueError(f"{path} has a NaN in its weight {weight.name!r}.")


def _graphs(graph: Any) -> Iterator[Any]:
    """The graph, and those in its branches and loops."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _graph_digest(graph: Any, output: str) -> bytes:
    """Part by part, since one message may not exceed 2 GB."""
    digest = hashlib.sha256(output.encode())
    for part in (*graph.node, *graph.initializer):
        digest.update(part.SerializeToString(deterministic=True))
    return digest.digest()


def _fits(shape: tuple[int, ...], declared: Axes) -> bool:
    return all(wanted in (None, size) for size, wanted in zip(shape, declared, strict=True))
