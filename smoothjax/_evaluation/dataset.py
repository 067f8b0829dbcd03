"""Certifying a whole data set, in a way that survives an interruption."""

import dataclasses
import math
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._certification.certify import certification
from smoothjax._certification.statistics import ceiling
from smoothjax._certification.stopping import Stop
from smoothjax._display import progress_bar
from smoothjax._evaluation.labels import compare_classes, rows_to_judge, warn_near_chance
from smoothjax._evaluation.log import format_rows, open_log
from smoothjax._evaluation.reading import parse_log, run_name
from smoothjax._evaluation.run import Run
from smoothjax._items import Items, from_one_hot, has_items
from smoothjax._noise.base import Noise
from smoothjax._sampling.devices import check_same_everywhere
from smoothjax._sampling.driver import plain_outputs
from smoothjax._sampling.engine import Job
from smoothjax._sampling.fingerprint import fingerprints
from smoothjax._sampling.forward import Batch
from smoothjax._sampling.job import check_accepted, make_job
from smoothjax._sampling.keys import input_keys, one_seed, seed_words
from smoothjax._sampling.model import Model, evaluation_copy, trace_model
from smoothjax._sampling.stream import stream
from smoothjax._storage import PathLike, describe, digest, to_numpy, versions
from smoothjax._validation import (
    Context,
    Numbers,
    check_batch,
    check_context,
    check_count,
    check_inputs,
    check_labels,
    check_one_array,
)

_EXAMPLES = 8  # Inputs on which a model is tried, if its rows may depend on each other.
_DIGEST_BLOCK = 2**24  # Entries of the inputs. Stored fingerprints depend on it.


def certify_dataset(
    key: jax.Array,
    model: Model,
    inputs: Any,
    labels: ArrayLike | None,
    noise: Noise,
    *,
    context: Context = None,
    path: PathLike | None = None,
    every: int = 1,
    indices: Numbers | None = None,
    num_samples: int = 100_000,
    num_selection_samples: int = 100,
    alpha: float = 0.001,
    bound: Literal["one_vs_rest", "runner_up"] = "one_vs_rest",
    stop: Stop | None = None,
    batch_size: int | None = None,
    share_noise: bool = False,
    mesh: Mesh | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Run:
    """Runs `certify` on a data set, with progress and a log that the same call resumes.

    Each input's key comes from its index, so a subset gets the same noise as the whole. Arguments
    that are not listed here are those of `certify`.

    Args:
        inputs: An array of any size. It may be memory-mapped: only a part is read at a time. Or
            a data set with `__len__` and `__getitem__`, such as PyTorch's or Grain's, which is
            read only at the indices that are certified.
        labels: The true class of each input, as an index or one-hot. None takes them from the data
            set, whose items are then pairs `(input, label)` or dicts such as `{"image", "label"}`.
        path: Where to write the log, with the settings beside it in `<path>.json`. An existing log
            is resumed, or refused if the settings, weights, data or context differ. It is never
            replaced.
        every: Certifies only the inputs 0, `every`, `2 * every` and so on.
        indices: Certifies only these inputs.
        chunk_size: The most inputs that are certified together. By default, enough to keep every
            batch full. It changes no result, and each row is stored as soon as it is finished.
        progress: Whether to show a progress bar.
    """
    inputs, labels, chosen = _open_data(inputs, labels, every, indices)
    context = jax.tree.map(to_numpy, check_context(context, len(inputs)))
    words = one_seed(key) if share_noise else input_keys(key, len(inputs))
    data = _Data(inputs, context, np.broadcast_to(to_numpy(words), (len(inputs), 2)))
    width = None if chunk_size is None else check_count("chunk_size", chunk_size)
    job = make_job(
        certification(noise, num_samples, num_selection_samples, alpha, bound, stop),
        model, data.read(chosen[:_EXAMPLES]), noise, batch_size=batch_size, share_noise=share_noise,
        mesh=mesh, num_inputs=min(width or len(chosen), len(chosen)),
    )  # fmt: skip
    num_logits = job.program.output.shape[1]
    compare_classes(getattr(inputs, "classes", None), labels, num_logits)
    check_labels(labels, len(inputs), num_logits)
    digests = data.check_and_digest(chosen, noise)
    check_labels(labels, len(inputs), num_logits)  # Those that came with the items are now known.
    options = {
        "num_samples": num_samples, "num_selection_samples": num_selection_samples,
        "alpha": alpha, "bound": bound, "share_noise": share_noise,
    }  # fmt: skip
    settings = {
        "noise": describe(noise),
        **{name: np.asarray(value).item() for name, value in options.items()},
        "stop": describe(stop),
        "ceiling": ceiling(num_samples, noise, alpha),
        "seed": _describe_key(key),
        "num_inputs": len(chosen),
        "indices": digest([chosen]),
        **digests,
        "labels": digest([labels[chosen].astype(np.int64)]),
        **_describe_model(model, job, data.read(chosen[:1])),
        "versions": versions(),
    }
    shared = {name: repr(value) for name, value in settings.items() if name != "logits"}
    check_same_everywhere(job.layout.mesh, **shared)
    file = None if path is None else Path(path)
    name, judged_at = "run" if file is None else run_name(file), rows_to_judge(labels[chosen])

    with open_log(file, settings, chosen) as log:
        # A damaged row shows now, not last.
        parse_log(log.text(waiting=True), file or name, name, settings)
        missing, checked = log.missing(), False
        with progress_bar(progress, "input", len(chosen), len(chosen) - len(missing)) as bar:
            for part, cert, seconds in stream(job, data.read, missing, width):
                log.append(format_rows(part, labels[part], cert, seconds))
                bar.update(len(part))
                if not checked and len(log.rows) >= judged_at:
                    warn_near_chance(parse_log(log.text(), name, name, settings), num_logits)
                    checked = True
    return dataclasses.replace(parse_log(log.text(), name, name, settings), noise=noise)


@dataclasses.dataclass(frozen=True)
class _Data:
    """The inputs of a run on the host, with their context and the words of their keys."""

    inputs: Any
    context: Context
    keys: np.ndarray

    def read(self, indices: np.ndarray) -> Batch:
        """Some of the inputs, in the types that JAX will hold them in."""
        wide = jax.dtypes.canonicalize_dtype(self.inputs.dtype) == np.float64
        rows = self.inputs[indices] if len(indices) else np.zeros((0, *self.inputs.shape[1:]))
        context = jax.tree.map(
            lambda x: x[indices].astype(jax.dtypes.canonicalize_dtype(x.dtype)), self.context
        )
        rows = np.asarray(rows, float if wide else np.float32)
        return Batch._make([rows, context, self.keys[indices]])

    def check_and_digest(self, chosen: np.ndarray, noise: Noise) -> dict[str, str | None]:
        """Reads the chosen inputs once, so that a bad one is found before hours are spent."""
        step = max(_DIGEST_BLOCK // max(math.prod(self.inputs.shape[1:]), 1), 1)
        parts = [chosen[first : first + step] for first in range(0, len(chosen), step)]

        def checked(part: np.ndarray) -> jax.Array:
            check_accepted(block := check_inputs(self.inputs[part]), noise, part)
            return block

        context = (array[part] for array in jax.tree.leaves(self.context) for part in parts)
        return {
            "inputs": digest(map(checked, parts)),
            "context": None if self.context is None else digest(context),
        }


def _open_data(
    inputs: Any, labels: ArrayLike | None, every: int, indices: Numbers | None
) -> tuple[Any, np.ndarray, np.ndarray]:
    """The inputs as something like an array on the host, their labels, and the chosen indices."""
    check_one_array(inputs)
    given = None if labels is None else from_one_hot(to_numpy(labels), "`labels`")
    if has_items(inputs, labelled=given is not None):
        chosen = _choose(len(inputs), every, indices)
        items = Items(inputs, given, first=int(chosen[0]) if len(chosen) else 0)
        return items, items.labels, chosen
    if given is None:
        raise TypeError(
            "`labels` can be None only for a data set whose items hold them. Pass the labels, or "
            "unpack what `image_folder` returns: `*folder`."
        )
    if hasattr(inputs, "__dlpack__") or not hasattr(inputs, "dtype"):
        inputs = to_numpy(inputs)  # A tensor or a list. Other arrays may be on a disk.
    check_batch(inputs)
    return inputs, given, _choose(len(inputs), every, indices)


def _choose(size: int, every: int, indices: Numbers | None) -> np.ndarray:
    if indices is None:
        return np.arange(0, size, check_count("every", every), dtype=np.int64)
    if every != 1:
        raise ValueError("Pass `every` or `indices`, not both.")
    chosen = np.asarray(indices)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
        raise TypeError("`indices` must be a list of integers. For a mask, use `np.flatnonzero`.")
    if np.any((chosen < 0) | (chosen >= size)) or len(np.unique(chosen)) < len(chosen):
        raise ValueError(f"`indices` must be distinct, and from 0 to {size - 1}.")
    return chosen.astype(np.int64)


def _describe_key(key: jax.Array) -> int | str:
    """The seed of `jax.random.key(seed)`, or a fingerprint of many keys."""
    words = np.asarray(seed_words(key))
    return int(words[0]) << 32 | int(words[1]) if words.ndim == 1 else digest([words])


def _describe_model(model: Model, job: Job, first: Batch) -> dict[str, Any]:
    """Fingerprints of the model on one row, so that no batch size changes them, and its logits.

    The logits tell models apart where fingerprints cannot: behind a callback, or across releases.
    """
    program = trace_model(evaluation_copy(model), first.inputs, 1, first.context)
    row = jax.tree.map(lambda x: np.resize(x, (1, *x.shape[1:])), first)
    logits = np.asarray(plain_outputs(program, job.layout, row), np.float32)[0, :16]
    return {**fingerprints(program), "logits": np.where(np.isfinite(logits), logits, 0).tolist()}
