"""Certifying a whole data set, in a way that survives an interruption."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._certification.certify import certification, continued
from smoothjax._certification.patch import patch_question
from smoothjax._certification.stopping import Stop
from smoothjax._certification.top_k import check_k
from smoothjax._data.classes import compare_classes
from smoothjax._data.opening import open_data
from smoothjax._devices.hosts import check_same_everywhere, digest, to_numpy
from smoothjax._display import progress_bar
from smoothjax._files.atomic import PathLike
from smoothjax._files.formats import describe, describe_seed, versions
from smoothjax._noise.bands import Bands
from smoothjax._noise.base import Noise, check_noise
from smoothjax._program.fingerprint import fingerprints
from smoothjax._program.modules import Model, evaluation_copy
from smoothjax._program.tracing import trace_model
from smoothjax._runs.behaviour import contradiction, describe_outputs
from smoothjax._runs.chance import rows_to_judge, warn_near_chance
from smoothjax._runs.columns import COLUMNS, sparse_votes
from smoothjax._runs.inputs import Data, check_shard
from smoothjax._runs.log import Log, open_log
from smoothjax._runs.proofs import PATCH, proved, run_ceiling, task_of
from smoothjax._runs.reading import run_name
from smoothjax._runs.reuse import Earlier, read_earlier
from smoothjax._runs.run import Run, best_look, check_top_k
from smoothjax._sampling.engine import Job
from smoothjax._sampling.forward import Batch
from smoothjax._sampling.job import make_job
from smoothjax._sampling.keys import input_keys, one_seed, seed_words
from smoothjax._sampling.question import Question, Start
from smoothjax._sampling.stream import Finished, stream
from smoothjax._validation import Context, Numbers, check_context, check_count, check_labels

_EXAMPLES = 8  # Inputs on which a model is tried, if its rows may depend on each other.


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
    shard: tuple[int, int] | None = None,
    reuse: PathLike | None = None,
    num_samples: int = 100_000,
    num_selection_samples: int = 100,
    alpha: float = 0.001,
    bound: Literal["one_vs_rest", "runner_up"] = "one_vs_rest",
    stop: Stop | None = None,
    top_k: int | None = None,
    batch_size: int | None = None,
    share_noise: bool = False,
    mesh: Mesh | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Run:
    """Runs `certify` on a data set, with progress and a log that the same call resumes.

    Each input's key comes from its index, so an input gets the same noise whichever others are
    certified with it. Arguments that are not listed here are those of `certify`.

    Args:
        inputs: An array of any size. It may be memory-mapped: only a part is read at a time. Or
            a data set with `__len__` and `__getitem__`, such as PyTorch's or Grain's, which is
            read only at the indices that are certified.
        labels: The true class of each input, as an index or one-hot. None takes them from the data
            set, whose items are then pairs `(input, label)` or dicts such as `{"image", "label"}`.
        noise: As for `certify`, or `Bands` for the certificate of `certify_patch`. That certificate
            is exact, so the key, the numbers of samples and `alpha` then have no effect.
        path: Where to write the log, with the settings beside it in `<path>.json`. An existing log
            is resumed, or refused if the settings, model, data or context differ. Finished rows
            are never overwritten.
        every: Certifies only the inputs 0, `every`, `2 * every` and so on.
        indices: Certifies only these inputs.
        shard: Splits the work between jobs. With `(k, count)`, this call certifies every `count`-th
            of the chosen inputs, starting at position `k`, which counts from 0. Give each shard a
            `path` of its own, and join them with `merge_runs`.
        reuse: The path of an earlier log of the same model, data, noise and key. Its votes are
            kept, so only new inputs are sampled. If neither run stops early, `num_samples` may also
            grow, and then only the extra samples are drawn. The result equals that of a fresh run.
            If you report the better of the two results, their failure probabilities add up.
        top_k: Certifies that each label stays among the top `top_k` classes, as `certify_top_k`
            does. With `reuse`, the votes of a plain run give this without any new sample.
        chunk_size: The most inputs that are certified together. By default, enough to keep every
            batch full. It changes no result, and each row is stored as soon as it is finished.
        progress: Whether to show a progress bar.
    """
    number, count = check_shard(shard)
    file = None if path is None else Path(path)
    if not isinstance(reuse, PathLike | None):
        raise TypeError(f"`reuse` must be the path of a log, not a {type(reuse).__name__}.")
    if reuse is not None and file is not None and Path(reuse).resolve() == file.resolve():
        raise ValueError("`path` must differ from `reuse`, since the earlier log is never changed.")
    check_noise(noise)
    inputs, labels, chosen = open_data(inputs, labels, every, indices, noise.accepts_integer_inputs)
    options: dict[str, Any] = {
        "num_samples": num_samples, "num_selection_samples": num_selection_samples,
        "alpha": alpha, "bound": bound, "share_noise": share_noise,
    }  # fmt: skip
    question, options = _plan(noise, inputs.shape[1:], options, stop, top_k)
    options["seed"] = None if isinstance(noise, Bands) else _describe_key(key)
    context = jax.tree.map(to_numpy, check_context(context, len(inputs)))
    words = one_seed(key) if share_noise else input_keys(key, len(inputs))
    data = Data(inputs, labels, context, np.broadcast_to(to_numpy(words), (len(inputs), 2)))
    own = chosen[number::count]
    width = None if chunk_size is None else check_count("chunk_size", chunk_size)
    job = make_job(
        question, model, data.read(chosen[:_EXAMPLES]), noise, batch_size=batch_size,
        share_noise=options["share_noise"], mesh=mesh, num_inputs=min(width or len(own), len(own)),
    )  # fmt: skip
    num_logits = job.program.output.shape[1]
    if top_k is not None:
        check_k(top_k, num_logits)
    compare_classes(getattr(inputs, "classes", None), labels, num_logits)
    check_labels(labels, len(inputs), num_logits)

    def describe_at(indices: np.ndarray) -> dict[str, Any]:
        if indices.max(initial=-1) >= len(inputs):
            raise ValueError(
                f"{reuse} has input {indices.max()}, but there are only {len(inputs)} inputs."
            )
        found = data.describe(indices, noise)
        check_labels(labels, len(inputs), num_logits)  # Now also those that came with the items.
        return (
            found
            | _fingerprints(model, data.read(indices[:1]))
            | describe_outputs(job, data, indices)
        )

    settings = {
        "noise": describe(noise),
        **options,
        "ceiling": run_ceiling(noise, options),
        **describe_at(chosen),  # Every shard describes the whole, so that a merge can compare them.
        "versions": versions(),
        **({"shard": [number, count]} if count > 1 else {}),
    }
    blank = _without_rows("run" if file is None else run_name(file), noise, settings)
    earlier, replay = Earlier(blank, blank), functools.partial(contradiction, job, data)
    if reuse is not None:
        earlier = read_earlier(Path(reuse), blank, own, describe_at, replay)
    shared = {
        name: repr(value) for name, value in settings.items() if name not in ("logits", "behaviour")
    }
    reused = repr([digest([rows.index, rows.count]) for rows in earlier])
    check_same_everywhere(job.layout.mesh, **{"shard": "", **shared}, reuse=reused)
    with open_log(file, own, earlier.finished, replay) as log:
        _fill(log, job, data, earlier, width, progress)
    return log.rows


def _plan(
    noise: Noise, shape: tuple[int, ...], given: dict[str, Any], stop: Stop | None, k: int | None
) -> tuple[Question, dict[str, Any]]:
    """What to ask of each input, and the options as the log keeps them."""
    samples, selection, alpha, bound, _ = given.values()
    if isinstance(noise, Bands):
        if stop is not None or k is not None or bound != "one_vs_rest":
            raise ValueError(
                "`Bands` gives exact certificates. Use it without `stop`, `bound` or `top_k`."
            )
        exact = {"num_selection_samples": 0, "alpha": 0.0, "share_noise": False, "stop": None}
        return patch_question(noise, shape), given | exact | {"num_samples": shape[noise.axis]}
    question = certification(noise, samples, selection, alpha, bound, stop)
    options = {name: np.asarray(value).item() for name, value in given.items()}
    options |= {"stop": describe(stop)} | ({} if k is None else {"top_k": check_count("top_k", k)})
    check_top_k(noise, options)
    return question, options


def _fill(
    log: Log, job: Job, data: Data, earlier: Earlier, width: int | None, progress: bool
) -> None:
    """Certifies the inputs that the log lacks."""
    missing, total, num_logits = log.missing(), len(log.indices), job.program.output.shape[1]
    judged_at = rows_to_judge(data.labels[log.indices])

    def start(indices: np.ndarray) -> Start:
        return continued(job.question, *earlier.votes(indices, num_logits))

    with progress_bar(progress, "input", total, total - len(missing)) as bar:
        for part in stream(job, data.read, missing, width, start if len(earlier.begun) else None):
            log.append(_as_rows(log.rows, part, data.labels, earlier.seconds(part.numbers)))
            bar.update(len(part.numbers))
            if len(log.rows) >= judged_at:
                warn_near_chance(log.rows, num_logits)
                judged_at = total + 1


def _without_rows(name: str, noise: Noise, settings: dict[str, Any]) -> Run:
    types = {"integer": np.int64, "radius": float, "seconds": float, "votes": object}
    columns: dict[str, Any] = {
        column.attribute: np.zeros(0, types[column.kind])
        for column in COLUMNS
        if column.kind in types
    }
    return Run(
        name=name,
        norm=noise.norm,
        task=task_of(noise, settings),
        noise=noise,
        settings=settings,
        **columns,
    )


def _as_rows(run: Run, part: Finished, labels: np.ndarray, earlier_seconds: np.ndarray) -> Run:
    totals, notes = np.asarray(part.findings.totals), part.findings.notes
    candidate = totals[:, :-1].argmax(1) if run.task == PATCH else notes.candidate
    chosen = np.arange(totals.shape[1]) == candidate[:, None]
    last = totals[chosen], np.where(chosen, 0, totals).max(1), totals.sum(1)
    best = last if run.task == PATCH else notes.best_look.T
    rows = dataclasses.replace(
        run,
        index=part.numbers,
        label=labels[part.numbers].astype(np.int64),
        time=np.round(earlier_seconds + part.seconds, 6),
        candidate=candidate,
        count=last[0],
        runner_up_count=last[1],
        num_samples=last[2] if run.task == PATCH else notes.used,
        _look_count=best[0],
        _look_runner_up_count=best[1],
        _look_samples=best[2],
        _votes=sparse_votes(totals),
    )
    return proved(rows, best_look(rows))


def _describe_key(key: jax.Array) -> int | str:
    """The seed of `jax.random.key(seed)` if it is small, or else a fingerprint."""
    words = np.asarray(seed_words(key))
    return (
        describe_seed(int(words[0]) << 32 | int(words[1])) if words.ndim == 1 else digest([words])
    )


def _fingerprints(model: Model, first: Batch) -> dict[str, str]:
    """Of the model on one row, so that no batch size changes them."""
    return fingerprints(trace_model(evaluation_copy(model), first.inputs, 1, first.context))
