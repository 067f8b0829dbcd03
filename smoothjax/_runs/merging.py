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
from smoothjax._runs.settings import (
    DATA,
    SAMPLING,
    STATISTICS,
    changes,
    expected_rows,
    shard_of,
)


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
    shards = _in_order([_labelled(run) for run in given])
    # Shard k holds the inputs k, k + count, k + 2 count and so on.
    places = [number + len(shards) * np.arange(len(run)) for number, run in enumerate(shards)]
    merged = restored(take(joined(shards), np.argsort(np.concatenate(places))))
    if digest([merged.index]) != merged.settings["indices"]:
        raise ValueError(
            "The shards do not hold the inputs that their settings name, in that order. Was one of "
            "them sorted or edited, or put beside another shard's .json file?"
        )
    settings = {name: value for name, value in merged.settings.items() if name != "shard"}
    if not all(run.settings.get("behaviour") for run in shards):
        settings["behaviour"] = []  # That of one shard does not vouch for the others.
    merged = dataclasses.replace(
        merged,
        name="run" if path is None else run_name(Path(path)),
        settings=settings,
    )
    if path is not None:
        write_log(Path(path), merged)
    return merged


def _labelled(given: Run | PathLike) -> Run:
    """Reads the shard if it is a path, and then names it by that path, for messages."""
    run = given
    if not isinstance(run, Run):
        run = dataclasses.replace(read_rows(Path(run)), name=str(run))
    if not run.settings or run.candidate is None:
        raise ValueError(
            f"{run.name} has no counts or no settings, so it cannot be merged. Keep each log's "
            ".json file beside it."
        )
    return run


def _in_order(runs: list[Run]) -> list[Run]:
    """Sorts the shards. They must be of one run, and each must be finished and given once."""
    first, found, peers = runs[0], dict[int, Run](), dict[str, Run]()
    count = shard_of(first.settings)[1]
    for run in runs:
        number, total = shard_of(run.settings)
        # Operations can be compared only between shards that ran on the same releases.
        for other in (first, peers.setdefault(str(run.settings["versions"]), run)):
            if differ := changes(other.settings, run.settings, (*SAMPLING, *STATISTICS, *DATA)):
                raise ValueError(
                    f"{other.name} and {run.name} are not shards of one run, because these differ: "
                    f"{differ}."
                )
        if total != count:
            raise ValueError(f"{first.name} is one of {count} shards, but {run.name} of {total}.")
        if number in found:
            raise ValueError(f"Both {found[number].name} and {run.name} are shard {number}.")
        found[number] = run
    unrecorded = [run.name for run in runs if not run.settings.get("behaviour")]
    if unrecorded and len({run.settings["operations"] for run in runs}) > 1:
        raise ValueError(
            "The shards ran under different releases, and these hold nothing by which their models "
            f"could be compared: {', '.join(unrecorded)}. Repeat the call that made each. It "
            "checks the finished log against the model, and adds what is missing."
        )
    problems = [
        f"shard {number} ({run.name}) has {len(run):,} of its {expected_rows(run.settings):,} rows"
        for number, run in sorted(found.items())
        if len(run) != expected_rows(run.settings)
    ]
    if missing := [str(number) for number in range(count) if number not in found]:
        problems.insert(0, f"these are missing: {', '.join(missing)}")
    if problems:
        raise ValueError(f"Of the shards 0 to {count - 1}, {'; '.join(problems)}.")
    return [found[number] for number in range(count)]
