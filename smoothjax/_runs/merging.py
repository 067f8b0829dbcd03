"""Joining the shards of a run."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from smoothjax._devices.hosts import digest
from smoothjax._files.atomic import PathLike
from smoothjax._runs.log import write_log
from smoothjax._runs.reading import read_rows, run_name
from smoothjax._runs.run import Run, joined, restored, take
from smoothjax._runs.settings import Settings


def merge_runs(runs: Iterable[Run | PathLike], *, path: PathLike | None = None) -> Run:
    """Joins the shards of a run into the run that one call of `certify_dataset` would have given.

    A shard is the result of `certify_dataset` with `shard=`. It raises a `ValueError` if the shards
    differ in model, data, noise or options, or if any is missing or unfinished.

    Args:
        runs: Every shard, in any order, as a run or as the path of its log. A run that was not
            split counts as the only shard, so this also saves the result of `Run.reanalyze`.
        path: Where to write the merged log. A file that holds anything else is not replaced.
    """
    given = [runs] if isinstance(runs, Run | str | os.PathLike) else list(runs)
    if not given or not all(isinstance(run, Run | str | os.PathLike) for run in given):
        raise TypeError("`runs` must be one or more shards: runs, or the paths of their logs.")
    shards = _in_order(
        [run if isinstance(run, Run) else read_rows(Path(run).expanduser()) for run in given]
    )
    # Shard k holds the inputs k, k + count, k + 2 count and so on.
    places = [number + len(shards) * np.arange(len(run)) for number, run in enumerate(shards)]
    merged = restored(take(joined(shards), np.argsort(np.concatenate(places))))
    # Shards from before version 4 may lack radius 0 among those at which they stopped.
    stop = min(shards, key=lambda run: 0 in (run._stopped_at or ())).settings["stop"]
    settings = dataclasses.replace(Settings.of(merged.settings), shard=None, stop=stop)
    if digest([merged.index]) != settings.indices:
        raise ValueError(
            "The shards do not hold the inputs that their settings name, in that order. Was one of "
            "them sorted or edited, or put beside another shard's .json file?"
        )
    if not all(Settings.of(run.settings).behaviour for run in shards):
        settings = dataclasses.replace(settings, behaviour=[])  # No shard vouches for another.
    name = "run" if path is None else run_name(Path(path))
    merged = dataclasses.replace(merged, name=name, settings=settings.stored())
    if path is not None:
        write_log(Path(path).expanduser(), merged)
    return merged


def _in_order(runs: list[Run]) -> list[Run]:
    """Sorts the shards. They must be of one run, and each must be finished and given once."""
    found: dict[int, tuple[Run, Settings]] = {}
    peers, problems = dict[str, tuple[Run, Settings]](), []
    for run in runs:
        if (own := run._settings) is None or run.candidate is None:
            raise ValueError(
                f"{run.name} has no counts or no settings, so it cannot be merged. Keep each log's "
                ".json file beside it."
            )
        # Operations can be compared only between shards that ran on the same releases.
        peers.setdefault(str(own.versions), (run, own))
        number, count = own.part
        for other, theirs in peers.values():
            if differ := theirs.changes(own, "shard"):
                raise ValueError(
                    f"{other.name} and {run.name} are not shards of one run, because these differ: "
                    f"{differ}."
                )
            if (parts := theirs.part[1]) != count:
                raise ValueError(f"{other.name} is one of {parts} shards, {run.name} of {count}.")
        if number in found:
            raise ValueError(f"Both {found[number][0].name} and {run.name} are shard {number}.")
        found[number] = run, own
        if len(run) != (rows := own.num_rows):
            problems += [f"shard {number} ({run.name}) has {len(run):,} of its {rows:,} rows"]
    unrecorded = [run.name for run, own in found.values() if not own.behaviour]
    if unrecorded and len({own.operations for _, own in found.values()}) > 1:
        raise ValueError(
            "The shards ran under different releases, and these hold nothing by which their models "
            f"could be compared: {', '.join(unrecorded)}. Repeat the call that made each. It "
            "checks the finished log against the model, and adds what is missing."
        )
    if missing := [str(k) for k in range(min(count, len(found) + 20)) if k not in found]:
        more = f" and {rest:,} more" if (rest := count - len(found) - len(missing)) else ""
        problems.insert(0, f"these are missing: {', '.join(missing)}{more}")
    if problems:
        raise ValueError(f"Of the shards 0 to {count - 1}, {'; '.join(problems)}.")
    return [found[number][0] for number in range(count)]
