"""Certifying a whole data set, in a way that survives an interruption.

`Setup` plans the job and describes the run. The log then says which inputs are missing, those go
through the engine's `stream`, and each one's findings become a row as soon as it is finished.
"""

import dataclasses
import functools
from pathlib import Path
from typing import Literal

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._certification.certify import continued
from smoothjax._certification.stopping import Stop
from smoothjax._data.labelled import DataLike
from smoothjax._devices.hosts import digest
from smoothjax._display import progress_bar
from smoothjax._files.atomic import PathLike
from smoothjax._files.formats import describe
from smoothjax._noise.base import Noise
from smoothjax._program.modules import Model
from smoothjax._runs.begun import Begun, open_begun
from smoothjax._runs.columns import no_rows, sparse_votes
from smoothjax._runs.earlier import Earlier, read_earlier
from smoothjax._runs.forecast import Forecast
from smoothjax._runs.inputs import Data, check_shard, rows_to_judge, warn_near_chance
from smoothjax._runs.log import Log, open_log
from smoothjax._runs.reading import run_name
from smoothjax._runs.run import Run, proved
from smoothjax._runs.settings import Options, Settings, read_settings
from smoothjax._runs.setup import Setup, log_path
from smoothjax._runs.tasks import pose
from smoothjax._runs.tasks.task import LookCounts
from smoothjax._sampling.stream import Sampled, stream, unsampled
from smoothjax._validation import Context, Numbers, check_count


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
    part = check_shard(shard)
    file = log_path(path)
    reused_file = log_path(reuse, "reuse")
    if file and reused_file and file.resolve() == reused_file.resolve():
        raise ValueError("`path` must differ from `reuse`, since the earlier log is never changed.")
    width = None if chunk_size is None else check_count("chunk_size", chunk_size)
    data = Data.of(
        key,
        model,
        inputs,
        labels,
        noise,
        context=context,
        every=every,
        indices=indices,
        share_noise=share_noise,
    )
    options = Options(
        noise=describe(noise) or {},
        num_samples=num_samples,
        num_selection_samples=num_selection_samples,
        alpha=alpha,
        bound=bound,
        share_noise=share_noise,
        stop=None,
        top_k=top_k,
    )
    task, question = pose(noise, options, data.inputs.shape[1:], stop)
    setup = Setup.of(
        key, model, data, task, question, part, batch_size=batch_size, mesh=mesh, width=width
    )

    # Every shard describes all the chosen inputs, so that merging can compare the shards.
    settings = setup.settings_at(data.chosen)
    blank = Run(
        name=run_name(file),
        norm=noise.norm,
        task=task.name,
        noise=noise,
        settings=settings.stored(),
        **no_rows(),
    )
    replay = setup.objection_to
    earlier = Earlier(finished=blank, begun=blank)
    if reused_file is not None:
        settings_at = functools.partial(_settings_of_reused, setup, reused_file)
        earlier = read_earlier(reused_file, blank, setup.own, settings_at, replay)
    setup.check_same_everywhere(settings, reuse=[digest([run.index, run.count]) for run in earlier])

    with (
        open_log(file, setup.own, earlier.finished, replay) as log,
        open_begun(file, setup, settings.stored()) as begun,
    ):
        shares = _fill(log, setup, earlier, begun, width, progress)
    return dataclasses.replace(log.rows, stage_shares=shares)


def _settings_of_reused(setup: Setup, path: Path, indices: np.ndarray) -> Settings:
    size = len(setup.data.inputs)
    if indices.max(initial=-1) >= size:
        raise ValueError(f"{path} has input {indices.max()}, but there are only {size} inputs.")
    differ = setup.other_precision(Settings.of(read_settings(path)), indices)
    if differ:
        raise ValueError(f"{path} cannot be reused, because these differ: {differ}.")
    return setup.settings_at(indices)


def _fill(
    log: Log, setup: Setup, earlier: Earlier, begun: Begun, width: int | None, progress: bool
) -> tuple[float, ...] | None:
    """Certifies the inputs that the log lacks. Returns the run's `stage_shares`."""
    job = setup.job
    labels = setup.data.labels
    missing = log.missing()
    total = len(log.indices)
    stops = bool(log.rows.settings["stop"])
    estimable = setup.task.name is None and setup.task.options.bound == "one_vs_rest"
    forecast = Forecast(len(missing), int(job.question.stretches.ends[-1]), stops, estimable)
    judged_at = rows_to_judge(labels[log.indices])
    samples = 0
    # The rows that reach each stage of a cascade after the first. Other models have no entry.
    passed_on = np.zeros(len(job.voter.programs) - 1, np.int64)

    def start(indices: np.ndarray) -> Sampled:
        sampled = unsampled(job, indices)
        if stops or len(earlier.begun):
            so_far = earlier.begun_at(indices, setup.num_logits)
            reused = continued(job.question, so_far.candidate, so_far.votes, labels[indices])
            reused = jax.tree.map(lambda own, like: own.astype(like.dtype), reused, sampled.start)
            sampled = sampled._replace(start=reused, seconds=so_far.seconds)
        sampled = begun.resumed(sampled)
        passed_on[:] -= job.voter.rows_passed_on(sampled.record)  # That was in an earlier call.
        return sampled

    with progress_bar(progress, "input", total, total - len(missing)) as bar:
        for update in stream(job, setup.data.read, start, missing, width):
            samples += update.samples
            if update.finished is not None:
                log.append(_as_rows(log.rows, update.finished, labels))
                passed_on += job.voter.rows_passed_on(update.finished.record)
                bar.update(len(update.finished.numbers))
            begun.follow(update)
            if progress:
                forecast.follow(update)
            if len(log.rows) >= judged_at:
                warn_near_chance(log.rows.label, log.rows.prediction, setup.num_logits)
                judged_at = total + 1  # Never again.
    if not len(passed_on) or not samples:
        return None
    return 1.0, *(passed_on / samples).tolist()


def _as_rows(run: Run, finished: Sampled, labels: np.ndarray) -> Run:
    """The rows of finished inputs, with the settings of this run."""
    assert run._task is not None
    findings = finished.start.findings
    totals = np.asarray(findings.totals)
    candidate, best_look = run._task.choose(findings)
    is_candidate = np.arange(totals.shape[1]) == candidate[:, None]
    count = totals[is_candidate]
    runner_up_count = np.where(is_candidate, 0, totals).max(1)
    num_samples = totals.sum(1)
    if best_look is None:
        best_look = LookCounts(count, runner_up_count, num_samples)
    rows = dataclasses.replace(
        run,
        index=finished.numbers,
        label=labels[finished.numbers].astype(np.int64),
        time=np.round(finished.seconds, 6),
        candidate=candidate,
        count=count.astype(np.int64),
        runner_up_count=runner_up_count.astype(np.int64),
        num_samples=num_samples,
        _look_count=best_look.top,
        _look_runner_up_count=best_look.rival,
        _look_samples=best_look.samples,
        _votes=sparse_votes(totals),
    )
    return proved(rows, best_look)
