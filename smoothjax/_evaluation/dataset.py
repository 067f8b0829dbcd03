"""Certifying a whole data set, in parts that survive an interruption."""

import dataclasses
import functools
import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._certification.certify import certify
from smoothjax._certification.statistics import ceiling
from smoothjax._certification.stopping import Stop, StopAtRadii
from smoothjax._display import progress_bar
from smoothjax._evaluation.log import format_rows, open_log
from smoothjax._evaluation.reading import parse_log, run_name
from smoothjax._evaluation.run import Run
from smoothjax._noise.base import Noise
from smoothjax._sampling.keys import as_key, input_keys, seed_words
from smoothjax._sampling.launch import check_accepted
from smoothjax._sampling.model import Model, evaluation_copy, trace_model
from smoothjax._sampling.program import Program, fingerprints
from smoothjax._storage import PathLike, describe, digest, versions
from smoothjax._validation import Numbers, check_batch, check_count, check_inputs, check_labels

_FIRST_CHECK = 100  # Inputs after which accuracy near chance is reported.
_MOST_ENTRIES = 2**24  # Of the inputs that are in memory at once.
_CPU_WORK, _ACCELERATOR_WORK = 2**33, 2**41  # Activations in a chunk: some seconds' worth.


def certify_dataset(
    key: jax.Array,
    model: Model,
    inputs: Any,
    labels: ArrayLike,
    noise: Noise,
    *,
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
        inputs: An array of any size. It may be memory-mapped: only a chunk is read at a time.
        labels: The true class of each input.
        path: Where to write the log, with the settings beside it in `<path>.json`. An existing log
            is resumed, or refused if the settings, weights or data differ. It is never replaced.
        every: Certifies only the inputs 0, `every`, `2 * every` and so on.
        indices: Certifies only these inputs.
        chunk_size: How many inputs are certified, and then written, together. By default it is
            chosen from the cost of the model.
        progress: Whether to show a progress bar.
    """
    inputs = inputs if hasattr(inputs, "shape") else np.asarray(inputs)
    check_batch(inputs)
    chosen, labels = _choose(len(inputs), every, indices), np.asarray(labels)
    keys = as_key(input_keys(key, len(inputs))[chosen])
    options: dict[str, Any] = {
        "num_samples": num_samples, "num_selection_samples": num_selection_samples,
        "alpha": alpha, "bound": bound, "share_noise": share_noise,
    }  # fmt: skip
    run_chunk: Callable = functools.partial(
        certify, model=model, noise=noise, stop=stop, batch_size=batch_size, mesh=mesh, **options
    )
    # An empty batch has every option checked before a file is touched.
    empty = check_inputs(np.zeros((0, *inputs.shape[1:]), inputs.dtype))
    jax.eval_shape(lambda: run_chunk(key if share_noise else keys[:0], inputs=empty))
    program = trace_model(evaluation_copy(model), empty, rows=1)
    check_labels(labels, len(inputs), classes := program.output.shape[1])
    settings = {
        "noise": describe(noise),
        **{name: np.asarray(value).item() for name, value in options.items()},
        "stop": describe(stop),
        "ceiling": ceiling(num_samples, noise, alpha),
        "seed": _describe_key(key),
        "num_inputs": len(chosen),
        "indices": digest([chosen]),
        "inputs": _check_and_digest(inputs, chosen, noise),
        "labels": digest([labels[chosen].astype(np.int64)]),
        **fingerprints(program),
        "logits": _first_logits(program, _padded(inputs[chosen[:1]], 1)),
        "versions": versions(),
    }
    if chunk_size is None:
        chunk_size = _suitable_chunk(program, empty, num_samples, stop, share_noise, mesh)
    size = max(min(check_count("chunk_size", chunk_size), len(chosen)), 1)
    file = None if path is None else Path(path)
    name, checked = "run" if file is None else run_name(file), False

    with open_log(file, settings, chosen) as log:
        parse_log(log.text(), file or name, name, settings)  # A damaged row shows now, not last.
        with progress_bar(progress, "input", len(chosen), len(log.rows)) as bar:
            while (done := len(log.rows)) < len(chosen):
                # Resuming repeats a chunk whole, so that its arithmetic is the same to the bit.
                places = np.arange(first := done - done % size, first + size)
                part, start = chosen[first : first + size], time.perf_counter()
                chunk_keys = key if share_noise else keys[np.minimum(places, len(chosen) - 1)]
                cert = run_chunk(chunk_keys, inputs=_padded(inputs[part], size))
                jax.block_until_ready(cert)
                rows = format_rows(part, labels[part], cert, time.perf_counter() - start)
                log.append(rows[done - first :])
                bar.update(len(log.rows) - done)
                if not checked and len(log.rows) >= min(_FIRST_CHECK, len(chosen)):
                    _warn_near_chance(parse_log(log.text(), name, name, settings), classes)
                    checked = True
    return dataclasses.replace(parse_log(log.text(), name, name, settings), noise=noise)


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


def _first_logits(program: Program, row: jax.Array) -> list[float]:
    """They tell models apart where fingerprints cannot: behind a callback, or across releases."""
    logits = np.asarray(_call(program, row), np.float32)[0, :16]
    return np.where(np.isfinite(logits), logits, 0).tolist()


_call = jax.jit(Program.__call__)


def _check_and_digest(inputs: Any, chosen: np.ndarray, noise: Noise) -> str:
    """Reads the chosen inputs once, so that a bad one is found before hours are spent."""
    step = max(_MOST_ENTRIES // max(math.prod(inputs.shape[1:]), 1), 1)

    def read(first: int) -> jax.Array:
        part = chosen[first : first + step]
        check_accepted(block := check_inputs(inputs[part]), noise, part)
        return block

    return digest(map(read, range(0, len(chosen), step)))


def _suitable_chunk(
    program: Program, empty: jax.Array, samples: int, stop: Stop | None, shared: bool, mesh: Any
) -> int:
    """It depends on no clock, so that a resumed run has the same chunks as an unbroken one."""
    features = max(math.prod(empty.shape[1:]), 1)
    cost = samples * (features + sum(value.aval.size for value in program.activations()))
    work = _CPU_WORK if jax.default_backend() == "cpu" else _ACCELERATOR_WORK
    work *= (mesh.size if mesh else 1) * (8 if isinstance(stop, StopAtRadii) or shared else 1)
    return max(min(work // cost, _MOST_ENTRIES // features, 128), 1)


def _padded(inputs: Any, size: int) -> jax.Array:
    """Fills the last chunk with NaN, which is never sampled, so that it needs no compilation."""
    array = check_inputs(inputs)
    padding = [(0, size - len(array))] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, padding, constant_values=jnp.nan)


def _warn_near_chance(run: Run, classes: int) -> None:
    chance, accuracy = 1 / classes, run.correct.mean()
    margin = max(2.5 * math.sqrt(chance * (1 - chance) / len(run)), 0.03)
    if len(run) >= _FIRST_CHECK // 4 and accuracy < chance + margin:
        warnings.warn(
            f"Accuracy is {accuracy:.0%} on the first {len(run)} inputs, where chance is "
            f"{chance:.1%}. The usual causes: the pixel scale ([0, 1] or [0, 255]), normalisation "
            "that is missing from the model, the label order, or a model not trained with noise.",
            stacklevel=3,
        )
