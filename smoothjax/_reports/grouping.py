"""The runs that a table or a plot compares: as they are listed, or by method and sigma."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from smoothjax._devices.hosts import digest
from smoothjax._files.formats import differences
from smoothjax._noise.ablation import Ablation
from smoothjax._noise.gaussian import Gaussian
from smoothjax._reports.pairing import check_same_data
from smoothjax._reports.sigmas import known_sigma, split_name, with_sigma, without_seed
from smoothjax._runs.run import Run
from smoothjax._runs.tasks import task_named
from smoothjax._validation import warn

Runs = Run | Iterable[Run] | Mapping[str, Run | Iterable[Run]]


class Entry(NamedTuple):
    """The runs of a method at one sigma, one for each seed.

    Without grouping, it is one run, with its name as the method and None as the sigma.
    """

    method: str
    sigma: float | None
    runs: list[Run]


def comparable(
    runs: Runs, *, group: bool, envelope: bool = False, baseline: str | None = None
) -> list[Entry]:
    """Arranges the runs, and warns or raises where comparing them would mislead."""
    entries = _arrange(runs, group)
    _check_same_task(entries, pooled=envelope or baseline is not None)
    needed_for = "envelopes" if envelope else "a mean over seeds" if has_seeds(entries) else None
    if baseline is not None:
        if envelope and not group:
            raise ValueError(
                "One envelope would pool the baseline with the other runs. For an envelope of "
                "each method, use `group=True` or `--group`."
            )
        needed_for, names = "paired differences", [entry.method for entry in entries]
        if baseline not in names or (not group and names.count(baseline) > 1):
            raise ValueError(
                f"`baseline` must name exactly one {'method' if group else 'run'}, but is "
                f"{baseline!r}. There are: {', '.join(by_method(entries) if group else names)}."
            )
    check_same_data(all_runs(entries), needed_for=needed_for)
    if envelope:
        _check_envelopes(entries, group)
    return entries


def _arrange(runs: Runs, group: bool) -> list[Entry]:
    """The entries, in the order given."""
    named = _named(runs, group)
    if len({(run.norm, task_named(run.task).exact) for _, _, run in named}) > 1:
        raise ValueError("`runs` have radii in different norms, which cannot share an axis.")
    if not group:
        return [Entry(name, None, [dataclasses.replace(run, name=name)]) for name, _, run in named]
    entries: dict[tuple[str, float | None], Entry] = {}
    places: dict[tuple, Run] = {}
    for name, is_method, run in named:
        entry = _place(name, is_method, run)
        # Outside a method's list, only a seed in their names shows that runs belong together.
        place = *entry[:2], name if name != without_seed(name) else None
        if not is_method and place in places:
            raise ValueError(
                f"{places[place].name} and {name} are both {entry.method} at sigma "
                f"{entry.sigma:g}. Name their methods, with a dictionary of lists or --name. If "
                "they are seeds of one method, end their names in `-seed1` and so on."
            )
        places[place] = run
        entries.setdefault(entry[:2], entry._replace(runs=[])).runs.extend(entry.runs)
    for entry in entries.values():
        _check_seeds(entry)
    return list(entries.values())


def all_runs(entries: list[Entry]) -> list[Run]:
    return [run for entry in entries for run in entry.runs]


def has_seeds(entries: list[Entry]) -> bool:
    return any(len(entry.runs) > 1 for entry in entries)


def _check_seeds(entry: Entry) -> None:
    """Requires that the runs are repetitions of one experiment, and that none is there twice."""

    def terms(run: Run) -> dict[str, object]:
        return {"noise": type(run.noise).__name__, "task": run.task}

    seen, first = dict[str, Run](), next((r for r in entry.runs if r.settings), entry.runs[0])
    for run in entry.runs if len(entry.runs) > 1 else ():
        rows = digest([run.index, run.prediction, run.radius, run.time])
        other, problem = first, differences(terms(first), terms(run), terms(run))
        if run._settings and first._settings:
            problem = problem or first._settings.other_statistics(run._settings)
        problem = problem and f"these differ: {problem}"
        if rows in seen:
            other, problem = seen[rows], "they are the same run"
        if run._settings and run._settings.shard:
            problem = "shards must be joined, with `merge_runs` or `smoothjax merge`"
        if problem:
            raise ValueError(
                f"{entry.method} has several runs at sigma {entry.sigma:g}, such as {other.name} "
                f"and {run.name}, but they cannot count as its seeds: {problem}. Other methods "
                "need other names, from a dictionary or --name."
            )
        seen[rows] = run


def _check_same_task(entries: list[Entry], pooled: bool) -> None:
    """Warns if the runs certify different things, or raises if one figure would be `pooled`."""

    def task(run: Run) -> str:
        by_entry = isinstance(run.noise, Ablation) and run.noise.channel_axis is None
        return run.task or ("entries of any channel" if by_entry else "top-1")

    if len(tasks := set(map(task, all_runs(entries)))) > 1:
        message = f"The runs certify different things: {' and '.join(sorted(tasks))}."
        if pooled:
            raise ValueError(f"{message} They can have no envelope or baseline in common.")
        warn(message)


def by_sigma(entries: list[Entry]) -> list[list[Entry]]:
    """The entries at each sigma, from the smallest up, with the methods in one order."""
    if entries[0].sigma is None:
        return [entries]
    blocks: dict[float, list[Entry]] = {}
    for own in by_method(entries).values():
        for entry in own:
            blocks.setdefault(entry.sigma or 0, []).append(entry)
    return [blocks[sigma] for sigma in sorted(blocks)]


def by_method(entries: list[Entry]) -> dict[str, list[Entry]]:
    """The entries of each method, in the order that the methods first appear."""
    methods: dict[str, list[Entry]] = {}
    for entry in entries:
        methods.setdefault(entry.method, []).append(entry)
    return methods


def _check_envelopes(entries: list[Entry], group: bool) -> None:
    """Warns where an envelope would mix methods, or has fewer sigmas to choose from than others."""
    if group:
        sigmas = sorted({entry.sigma or 0 for entry in entries})
        present = {(entry.method, entry.sigma) for entry in entries}
        gaps = [
            f"{m} at {s:g}" for m in by_method(entries) for s in sigmas if (m, s) not in present
        ]
        if gaps:
            warn(f"The envelopes are over different sigmas: there is no run of {', '.join(gaps)}.")
        return
    seen: dict[float, Run] = {}
    for run in all_runs(entries):
        if (sigma := known_sigma(run)) and (other := seen.setdefault(sigma, run)) is not run:
            warn(
                f"The upper envelope pools {other.name} and {run.name}, which have the same sigma "
                "and so may be different methods. For an envelope of each method, use `group=True` "
                "or `--group`."
            )
            return


def on_equal_terms(entries: list[Entry]) -> list[Entry]:
    """Drops the Gaussian runs' votes if any run has none, so that all give lower bounds.

    A share of the votes is higher than its lower bound, so mixing the two would be unfair.
    """
    if all(run.count is not None for run in all_runs(entries)):
        return entries

    def bounded(run: Run) -> Run:
        return dataclasses.replace(run, count=None) if isinstance(run.noise, Gaussian) else run

    return [entry._replace(runs=list(map(bounded, entry.runs))) for entry in entries]


def _named(runs: Runs, group: bool) -> list[tuple[str, bool, Run]]:
    """Each run, with what the caller calls it and whether that is its method's name."""
    named: list[tuple[str, bool, Run]] = []
    if not isinstance(runs, Mapping):
        listed = [runs] if isinstance(runs, Run) else runs
        named = [(getattr(run, "name", ""), False, run) for run in listed]
    else:
        for name, value in runs.items():
            if isinstance(value, Iterable):
                named += [(str(name), True, run) for run in value]
            else:
                named.append((str(name), False, value))
    if not named or not all(isinstance(run, Run) for _, _, run in named):
        raise TypeError("`runs` must be one or more results of `certify_dataset` or `read_run`.")
    if not group and any(is_method for _, is_method, _ in named):
        raise TypeError("`runs` holds a list of runs for a method, which needs `group=True`.")
    return named


def _place(name: str, is_method: bool, run: Run) -> Entry:
    run = with_sigma(run, name)
    if (sigma := known_sigma(run)) is None:
        raise ValueError(
            f"{name} has a sigma for each feature, so it cannot be grouped by sigma. Compare it "
            "without `group`."
        )
    if is_method:
        if run.name == "run":  # As `certify_dataset` calls a run without a log.
            run = dataclasses.replace(run, name=f"{name}-{sigma:g}")
        return Entry(name, sigma, [run])
    method, ending = split_name(name)
    method = method if ending == sigma else without_seed(name)
    return Entry(method, sigma, [dataclasses.replace(run, name=name)])
