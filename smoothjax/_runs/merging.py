"""Joining the shards of a run. `shards.py` checks and orders them, and here their rows move."""

import dataclasses
from pathlib import Path

from smoothjax._runs.log import write_log
from smoothjax._runs.reading import run_name
from smoothjax._runs.run import Run, restored
from smoothjax._runs.selecting import joined, take
from smoothjax._runs.shards import GivenShard, plan_merge


def merge_certified(given: list[Run], path: Path | None) -> Run:
    """The run that one call of `certify_dataset` would have given."""
    plan = plan_merge([_as_shard(run) for run in given])
    end_to_end = joined([given[place] for place in plan.shard_order])
    rows = restored(take(end_to_end, plan.row_order))
    merged = dataclasses.replace(rows, name=run_name(path), settings=plan.settings.stored())
    if path is not None:
        write_log(path, merged)
    return merged


def _as_shard(run: Run) -> GivenShard:
    if run._settings is None or run.candidate is None:
        raise ValueError(
            f"{run.name} has no counts or no settings, so it cannot be merged. Keep each log's "
            ".json file beside it."
        )
    return GivenShard(run.name, run._settings, run.index)
