"""Certifying a whole data set, in a way that survives an interruption."""

import dataclasses
import functools
import sys
from pathlib import Path
from typing import Literal

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike
from tqdm import tqdm

from smoothjax._certification.certify import continued
from smoothjax._certification.stopping import Stop
from smoothjax._data.intake import check_data
from smoothjax._data.labelled import DataLike
from smoothjax._data.opening import choose_examples
from smoothjax._devices.hosts import check_same_everywhere, digest, to_numpy
from smoothjax._display import progress_bar
from smoothjax._files.atomic import PathLike
from smoothjax._files.formats import describe, describe_seed, versions
from smoothjax._noise.base import Noise, check_noise
from smoothjax._planning.steps import make_job
from smoothjax._program.modules import Model
from smoothjax._runs.behaviour import contradiction, describe_model
from smoothjax._runs.columns import no_rows, sparse_votes
from smoothjax._runs.earlier import Earlier, read_earlier
from smoothjax._runs.inputs import Data, check_shard, rows_to_judge, warn_near_chance
from smoothjax._runs.log import Log, open_log
from smoothjax._runs.reading import run_name
from smoothjax._runs.run import Run, proved
from smoothjax._runs.settings import Options, Settings
from smoothjax._runs.tasks import task_for
from smoothjax._sampling.job import Job
from smoothjax._sampling.keys import input_keys, one_seed, seed_words
from smoothjax._sampling.question import Start
from smoothjax._sampling.stream import Finished, stream
from smoothjax._validation import Context, Numbers, check_count, check_labels

_LONG = 300  # Seconds. A longer run says how long it will take.
_EXAMPLES = 8  # Inputs on which a model is tried, if its rows may depend on each other.


def certify_dataset(
    key: jax.Array,
    model: Model,
    inputs: DataLike,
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
            read only at the indices that are certified. Or a data loader, which is read once;
            one without a length needs `indices`. 8-bit pixels are divided by 255, as in `fit`.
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
        stop: As in `certify`. An input also ends as soon as it is certified as another class than
            its label, which changes no accuracy and no average radius.
        top_k: Certifies that each label stays among the top `top_k` classes, as `certify_top_k`
            does. With `reuse`, the votes of a plain run give this without any new sample.
        chunk_size: The most inputs that are certified together. By default, enough to keep every
            batch full. It changes no result, and each row is stored as soon as it is finished.
        progress: Whether to show a progress bar.
    """
    number, count = check_shard(shard)
    file = None if path is None else Path(path).expanduser()
    if not isinstance(reuse, PathLike | None):
        raise TypeError(f"`reuse` must be the path of a log, not a {type(reuse).__name__}.")
    reuse = None if reuse is None else Path(reuse).expanduser()
    if reuse is not None and file is not None and reuse.resolve() == file.resolve():
        raise ValueError("`path` must differ from `reuse`, since the earlier log is never changed.")
    check_noise(noise)
    examples, chosen = choose_examples(
        inputs, labels, context, every=every, indices=indices, integers=noise.accepts_integer_inputs
    )
    source, inputs, labels = inputs, examples.inputs, examples.labels
    given = Options(
        noise=describe(noise) or {}, num_samples=num_samples, alpha=alpha, bound=bound, stop=None,
        num_selection_samples=num_selection_samples, share_noise=share_noise, top_k=top_k,
    )  # fmt: skip
    question, options = task_for(noise, given).ask(inputs.shape[1:], stop)
    options = Options(**{name: np.asarray(value).item() for name, value in vars(options).items()})
    task = task_for(noise, options)
    context = jax.tree.map(to_numpy, examples.context)
    words = one_seed(key) if share_noise else input_keys(key, len(inputs))
    data = Data(inputs, labels, context, np.broadcast_to(to_numpy(words), (len(inputs), 2)))
    own = chosen[number::count]
    width = None if chunk_size is None else check_count("chunk_size", chunk_size)
    job = make_job(
        question, model, data.read(chosen[:_EXAMPLES]), noise, batch_size=batch_size,
        share_noise=share_noise and not task.exact, mesh=mesh,
        num_inputs=min(width or len(own), len(own)),
    )  # fmt: skip
    num_logits = job.program.output.shape[1]
    task.check_logits(num_logits)
    check_data(model, source, getattr(inputs, "classes", None), num_logits)
    check_labels(labels, len(inputs), num_logits)

    def settings_at(indices: np.ndarray) -> Settings:
        if indices.max(initial=-1) >= len(inputs):
            raise ValueError(
                f"{reuse} has input {indices.max()}, but there are only {len(inputs)} inputs."
            )
        found = data.describe(indices, noise, job.pooling)
        check_labels(labels, len(inputs), num_logits)  # Now also those that came with the items.
        return Settings(
            **vars(options), **found, **describe_model(model, job, data, indices),
            seed=None if task.exact else _describe_key(key), ceiling=task.most(),
            versions=versions(), shard=[number, count] if count > 1 else None,
        )  # fmt: skip

    settings = settings_at(chosen)  # Every shard describes the whole, so that merging can compare.
    blank = Run(
        name="run" if file is None else run_name(file), norm=noise.norm, task=task.name,
        noise=noise, settings=settings.stored(), **no_rows(),
    )  # fmt: skip
    earlier, replay = Earlier(blank, blank), functools.partial(contradiction, job, data)
    if reuse is not None:
        earlier = read_earlier(reuse, blank, own, settings_at, replay)
    shared = {k: repr(v) for k, v in vars(settings).items() if k not in ("logits", "behaviour")}
    reused = repr([digest([rows.index, rows.count]) for rows in earlier])
    check_same_everywhere(job.layout.mesh, **shared, reuse=reused)
    with open_log(file, own, earlier.finished, replay) as log:
        reached = _fill(log, job, data, earlier, width, progress)
    if len(reached) == 1 or not reached[0]:
        return log.rows
    return dataclasses.replace(log.rows, stage_shares=tuple((reached / reached[0]).tolist()))


def _fill(
    log: Log, job: Job, data: Data, earlier: Earlier, width: int | None, progress: bool
) -> np.ndarray:
    """Certifies the inputs that the log lacks. Returns the rows that ran in each stage."""
    missing, total, num_logits = log.missing(), len(log.indices), job.program.output.shape[1]
    judged_at, stops = rows_to_judge(data.labels[log.indices]), bool(log.rows.settings["stop"])
    reached = np.zeros(len(job.members), np.int64)

    def start(indices: np.ndarray) -> Start:
        candidate, votes, _ = earlier.begun_at(indices, num_logits)
        return continued(job.question, candidate, votes, data.labels[indices])

    def foretell(pace: float) -> None:
        samples = len(missing) * int(job.question.stretches.ends[-1])
        if progress and pace and samples > _LONG * pace:
            tqdm.write(_forecast(samples, pace, stops), sys.stderr)

    begins = start if stops or len(earlier.begun) else None
    with progress_bar(progress, "input", total, total - len(missing)) as bar:
        for part in stream(job, data.read, missing, width, begins, foretell):
            seconds = part.seconds + earlier.begun_at(part.numbers, num_logits)[2]
            log.append(_as_rows(log.rows, part._replace(seconds=seconds), data.labels))
            bar.update(len(part.numbers))
            reached += part.reached.sum(0)
            if len(log.rows) >= judged_at:
                warn_near_chance(log.rows, num_logits)
                judged_at = total + 1
    return reached


def _forecast(samples: int, pace: float, stops: bool) -> str:
    minutes = samples / pace / 60
    time = f"{minutes:.0f} minutes" if minutes < 120 else f"{minutes / 60:,.1f} hours"
    stopping = "" if stops else "stop early (--stop-within or --stop-at, or `stop`), "
    return (
        f"{'Up to ' * stops}{samples:,} samples take {'at most' if stops else 'about'} {time}. "
        f"To shorten that, {stopping}take fewer inputs (--every) or fewer samples (--num-samples). "
        "An interrupted log resumes."
    )


def _as_rows(run: Run, part: Finished, labels: np.ndarray) -> Run:
    assert run._task is not None
    totals, (candidate, best) = np.asarray(part.findings.totals), run._task.choose(part.findings)
    chosen = np.arange(totals.shape[1]) == candidate[:, None]
    last = np.array([totals[chosen], np.where(chosen, 0, totals).max(1), totals.sum(1)])
    best = last if best is None else best
    rows = dataclasses.replace(
        run,
        index=part.numbers,
        label=labels[part.numbers].astype(np.int64),
        time=np.round(part.seconds, 6),
        candidate=candidate,
        count=last[0],
        runner_up_count=last[1],
        num_samples=last[2],
        _look_count=best[0],
        _look_runner_up_count=best[1],
        _look_samples=best[2],
        _votes=sparse_votes(totals),
    )
    return proved(rows, best)


def _describe_key(key: jax.Array) -> int | str:
    """The seed of `jax.random.key(seed)` if it is small, or else a fingerprint."""
    words = np.asarray(seed_words(key))
    if words.ndim > 1:
        return digest([words])
    return describe_seed(int(words[0]) << 32 | int(words[1]))
