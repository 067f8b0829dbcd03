"""Opening and joining logs of either kind: those of `certify_dataset`, and those of `estimate`."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path

from smoothjax._estimates.journal import is_estimate_log, merge_estimates, read_estimate
from smoothjax._estimates.result import Estimate
from smoothjax._files.atomic import PathLike
from smoothjax._runs.merging import merge_certified
from smoothjax._runs.reading import read_certified, read_rows
from smoothjax._runs.run import Run

Logged = Run | Estimate


def read_run(path: PathLike, *, name: str | None = None, sigma: float | None = None) -> Logged:
    """Opens a log from `certify_dataset`, or one in the format of Cohen et al. (2019).

    The log of an `estimate` gives an `Estimate`, and any other a `Run`.

    If the log has vote counts and settings, each radius is checked against its counts. A radius
    that is too large is lowered, with a warning. That can happen after a spreadsheet rounded it.

    Args:
        path: A table with the columns `label`, `predict` and `radius`, and usually `idx`, `correct`
            and `time`, in any order and under any usual title. Tabs, commas or semicolons separate
            them.
        name: What tables and plots call the run. By default, the name of the file.
        sigma: The standard deviation of the Gaussian noise, for a log without settings. It is used
            by `Run.top_probability`, and by `report` to group runs.
    """
    file = Path(path).expanduser()
    found = read_estimate(file) if is_estimate_log(file) else read_certified(file, sigma)
    return dataclasses.replace(found, name=name or found.name)


def merge_runs(runs: Iterable[Logged | PathLike], *, path: PathLike | None = None) -> Logged:
    """Joins the shards of a run or an estimate into what one call would have given.

    A shard is the result of `certify_dataset` or `estimate` with `shard=`. It raises a `ValueError`
    if the shards differ in model, data, noise or options, or if any is missing or unfinished.

    Args:
        runs: Every shard, in any order, as a result or as the path of its log. One that was not
            split counts as the only shard, so this also saves the result of `Run.reanalyze`.
        path: Where to write the merged log. A file that holds anything else is not replaced.
    """
    given = [runs] if isinstance(runs, Logged | str | os.PathLike) else list(runs)
    if not given or not all(isinstance(run, Logged | str | os.PathLike) for run in given):
        raise TypeError("`runs` must be one or more shards: runs, or the paths of their logs.")
    shards = [run if isinstance(run, Logged) else _read_shard(run) for run in given]
    file = None if path is None else Path(path).expanduser()
    estimates = [shard for shard in shards if isinstance(shard, Estimate)]
    certified = [shard for shard in shards if isinstance(shard, Run)]
    if estimates and certified:
        raise ValueError(
            f"{estimates[0].name} is an estimate and {certified[0].name} is a run of certificates, "
            "so they are not shards of one call."
        )
    return merge_estimates(estimates, file) if estimates else merge_certified(certified, file)


def _read_shard(path: PathLike) -> Logged:
    """Messages name a shard by its whole path, since shards often differ only in their folder."""
    file = Path(path).expanduser()
    if is_estimate_log(file):
        return dataclasses.replace(read_estimate(file), name=str(file))
    return read_rows(file)
