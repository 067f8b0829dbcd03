"""Joining the shards of a run. `shards.py` checks and orders them, and here their rows move."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path

from smoothjax._files.atomic import PathLike
from smoothjax._runs.log import write_log
from smoothjax._runs.reading import read_rows, run_name
from smoothjax._runs.run import Run, joined, restored, take
from smoothjax._runs.shards import GivenShard, plan_merge


def merge_runs(runs: Iterable[Run | PathLike], *, path: PathLike | None = None) -> Run:
    """Joins the shards of a run into the run that one call of `certify_dataset` would have given.

    A shard is the result of `certify_dataset` with `shard=`. It raises a `ValueError` if the shards
    differ in model, data, noise or options, or if any is missing or unfinished.

    Args:
        runs: Every shard, in any order, as a run or as the path of its log. A run that was not
            split counts as the only shard, so this also saves the result of `Run.reanalyze`.
        path: Where to write the merged log. A file that holds anything else is not replaced.
    """
    given = _as_runs(runs)
    plan = plan_merge([_as_shard(run) for run in given])
    end_to_end = joined([given[place] for place in plan.shard_order])
    rows = restored(take(end_to_end, plan.row_order))
    name = "run" if path is None else run_name(Path(path))
    merged = dataclasses.replace(rows, name=name, settings=plan.settings.stored())
    if path is not None:
        write_log(Path(path).expanduser(), merged)
    return merged


def _as_runs(runs: Iterable[Run | PathLike]) -> list[Run]:
    """Checks the argument, and reads the shards that are given as paths."""
    given = [runs] if isinstance(runs, Run | str | os.PathLike) else list(runs)
    if not given or not all(isinstance(run, Run | str | os.PathLike) for run in given):
        raise TypeError("`runs` must be one or more shards: runs, or the paths of their logs.")
    return [run if isinstance(run, Run) else read_rows(Path(run).expanduser()) for run in given]


def _as_shard(run: Run) -> GivenShard:
    if run._settings is None or run.candidate is None:
        raise ValueError(
            f"{run.name} has no counts or no settings, so it cannot be merged. Keep each log's "
            ".json file beside it."
        )
    return GivenShard(run.name, run._settings, run.index)
