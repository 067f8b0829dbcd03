"""The runs that a table or a plot compares: as they are listed, or by method and sigma.

`comparable` is the way in for every table and plot. It turns what the caller passed into entries,
each of which becomes a row or a curve, and makes all checks that they can be compared.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from smoothjax._certification.allowances import sigmas_of
from smoothjax._estimates.result import Estimate
from smoothjax._logs import Logged
from smoothjax._reports.ceilings import Ceiling, common_ceiling
from smoothjax._reports.converted import ConvertedResult
from smoothjax._reports.estimated import EstimateResult
from smoothjax._reports.pairing import check_same_data
from smoothjax._reports.results import Result, run_result
from smoothjax._reports.seeds import check_comparable_seeds, check_distinct_seeds
from smoothjax._reports.sigmas import split_name, without_seed
from smoothjax._runs.reading import UNNAMED
from smoothjax._runs.run import Run
from smoothjax._runs.units import Unit
from smoothjax._validation import warn

Runs = Logged | Iterable[Logged] | Mapping[str, Logged | Iterable[Logged]]


class Entry(NamedTuple):
    """The results of a method at one sigma, one for each seed.

    Without grouping, it is one result, with its name as the method and None as the sigma.
    """

    method: str
    sigma: float | None
    results: list[Result]

    @property
    def is_estimate(self) -> bool:
        return any(result.is_estimate for result in self.results)


class _Given(NamedTuple):
    """A result, with the name of its method if the caller listed it under one."""

    result: Result
    listed_under: str | None


def comparable(
    runs: Runs,
    *,
    group: bool,
    envelope: bool = False,
    baseline: str | None = None,
    ceiling: Ceiling = None,
    unit: Unit | None = "inputs",
) -> list[Entry]:
    """Arranges the runs, and warns or raises where comparing them would mislead.

    With None as the `unit`, it chooses the one that says most about these runs.
    """
    entries = _arrange(runs, group)
    seeded = [entry for entry in entries if len(entry.results) > 1]
    for entry in seeded:
        check_comparable_seeds(entry.method, entry.results)
    _check_same_claim(entries, pooled=envelope or baseline is not None)

    if baseline is not None:
        _check_baseline(entries, baseline, group, envelope)
        needs_same_data = "paired differences"
    elif envelope:
        needs_same_data = "envelopes"
    elif seeded:
        needs_same_data = "a mean over seeds"
    else:
        needs_same_data = None
    check_same_data(all_results(entries), needed_for=needs_same_data)

    for entry in seeded:
        check_distinct_seeds(entry.method, entry.results)
    if envelope and group:
        _warn_of_missing_sigmas(entries)
    elif envelope:
        _warn_of_pooled_methods(entries)
    if unit is None:
        unit = _telling_unit(all_results(entries), ceiling)
    if unit == "sigmas" and (envelope or baseline is not None):
        _check_same_sigmas([entries] if envelope else by_sigma(entries))
    return _at_common_ceilings(_in_unit(entries, unit), ceiling)


def in_units_of_inputs(entries: list[Entry]) -> list[Entry]:
    """Undoes the `unit` of `comparable`."""

    def original(result: Result) -> Result:
        return result.original if isinstance(result, ConvertedResult) else result

    return [entry._replace(results=list(map(original, entry.results))) for entry in entries]


def all_results(entries: list[Entry]) -> list[Result]:
    return [result for entry in entries for result in entry.results]


def by_method(entries: list[Entry]) -> dict[str, list[Entry]]:
    """The entries of each method, in the order that the methods first appear."""
    methods: dict[str, list[Entry]] = {}
    for entry in entries:
        methods.setdefault(entry.method, []).append(entry)
    return methods


def by_sigma(entries: list[Entry]) -> list[list[Entry]]:
    """The entries at each sigma, from the smallest up, with the methods in one order.

    Without grouping, all entries are one block.
    """
    if entries[0].sigma is None:
        return [entries]
    blocks: dict[float, list[Entry]] = {}
    for own in by_method(entries).values():
        for entry in own:
            assert entry.sigma is not None
            blocks.setdefault(entry.sigma, []).append(entry)
    return [blocks[sigma] for sigma in sorted(blocks)]


def on_equal_terms(entries: list[Entry]) -> list[Entry]:
    """Drops the Gaussian runs' votes if any run has none, so that all give lower bounds.

    A share of the votes is higher than its lower bound, so mixing the two would be unfair.
    """
    if all(result.has_votes for result in all_results(entries)):
        return entries
    return [
        entry._replace(results=[result.without_votes() for result in entry.results])
        for entry in entries
    ]


def _arrange(runs: Runs, group: bool) -> list[Entry]:
    """The entries, in the order given."""
    given = _read_runs(runs, group)
    if len({(one.result.norm, one.result.exact) for one in given}) > 1:
        raise ValueError("`runs` have radii in different norms, which cannot share an axis.")
    if not group:
        return [Entry(one.result.name, None, [one.result]) for one in given]

    places: dict[tuple[str, float], list[_Given]] = {}
    for one in given:
        places.setdefault(_method_and_sigma(one), []).append(one)
    entries = []
    for (method, sigma), members in places.items():
        _check_meant_as_seeds(method, sigma, members)
        entries.append(Entry(method, sigma, [member.result for member in members]))
    return entries


def _read_runs(runs: Runs, group: bool) -> list[_Given]:
    given: list[_Given] = []
    if isinstance(runs, Mapping):
        for label, value in runs.items():
            given += _read_labelled(str(label), value, group)
    else:
        for run in runs if isinstance(runs, Iterable) else [runs]:
            given.append(_Given(_as_result(run, None, needs_sigma=group), None))
    if not given:
        raise TypeError("`runs` is empty. Pass results of `certify_dataset` or `read_run`.")
    return given


def _read_labelled(label: str, value: Logged | Iterable[Logged], group: bool) -> list[_Given]:
    """An item of a dictionary, which names one run or lists the runs of a method."""
    if not isinstance(value, Iterable):
        result = _as_result(value, label, needs_sigma=group)
        return [_Given(dataclasses.replace(result, name=label), None)]

    given = []
    for run in value:
        result = _as_result(run, label, needs_sigma=group)
        if not group:
            raise TypeError("`runs` holds a list of runs for a method, which needs `group=True`.")
        if result.name == UNNAMED and result.sigma is not None:
            result = dataclasses.replace(result, name=f"{label}-{result.sigma:g}")
        given.append(_Given(result, label))
    return given


def _as_result(run: object, label: str | None, *, needs_sigma: bool) -> Result:
    if isinstance(run, Estimate):
        return EstimateResult.of(run)
    if isinstance(run, Run):
        return run_result(run, label, needs_sigma=needs_sigma)
    raise TypeError(
        "`runs` must be one or more results of `certify_dataset`, `estimate` or `read_run`."
    )


def _method_and_sigma(given: _Given) -> tuple[str, float]:
    name = given.result.name
    sigma = given.result.sigma
    if sigma is None:
        raise ValueError(
            f"{given.listed_under or name} has a sigma for each feature, so it cannot be grouped "
            "by sigma. Compare it without `group`."
        )
    if given.listed_under is not None:
        return given.listed_under, sigma
    parts = split_name(name)
    if parts.number == sigma:
        return parts.method, sigma
    return without_seed(name), sigma  # Any other number is part of the method: `resnet-110`.


def _check_meant_as_seeds(method: str, sigma: float, members: list[_Given]) -> None:
    """Outside a method's list, only a seed in each name says that runs belong together."""
    if len(members) == 1:
        return
    seen: set[str] = set()
    for place, member in enumerate(members):
        if member.listed_under is not None:
            continue
        name = member.result.name
        if name == without_seed(name) or name in seen:
            other = members[1 if place == 0 else 0].result.name
            raise ValueError(
                f"{name} and {other} are both {method} at sigma {sigma:g}. Name their methods, "
                "with a dictionary of lists or --name. If they are seeds of one method, end all "
                "their names in `-seed1` and so on."
            )
        seen.add(name)


def _check_same_claim(entries: list[Entry], pooled: bool) -> None:
    """Warns if the runs certify different things, or raises if one figure would be `pooled`."""
    claims = sorted({result.claim for result in all_results(entries)})
    if len(claims) == 1:
        return
    message = f"The runs certify different things: {' and '.join(claims)}."
    if pooled:
        raise ValueError(f"{message} They can have no envelope or baseline in common.")
    warn(message)


def _check_baseline(entries: list[Entry], baseline: str, group: bool, envelope: bool) -> None:
    if envelope and not group:
        raise ValueError(
            "One envelope would pool the baseline with the other runs. For an envelope of "
            "each method, use `group=True` or `--group`."
        )
    names = list(by_method(entries)) if group else [entry.method for entry in entries]
    if names.count(baseline) != 1:
        raise ValueError(
            f"`baseline` must name exactly one {'method' if group else 'run'}, but is "
            f"{baseline!r}. There are: {', '.join(names)}."
        )


def _warn_of_missing_sigmas(entries: list[Entry]) -> None:
    """An envelope with fewer sigmas to choose from is at a disadvantage."""
    sigmas = [block[0].sigma for block in by_sigma(entries)]
    present = {(entry.method, entry.sigma) for entry in entries}
    gaps = [
        f"{method} at {sigma:g}"
        for method in by_method(entries)
        for sigma in sigmas
        if (method, sigma) not in present
    ]
    if gaps:
        warn(f"The envelopes are over different sigmas: there is no run of {', '.join(gaps)}.")


def _warn_of_pooled_methods(entries: list[Entry]) -> None:
    """One envelope is of one method, which has one run at each sigma."""
    seen: dict[float, Result] = {}
    for result in all_results(entries):
        if result.sigma is None:
            continue
        if result.sigma in seen:
            warn(
                f"The upper envelope pools {seen[result.sigma].name} and {result.name}, which have "
                "the same sigma and so may be different methods. For an envelope of each method, "
                "use `group=True` or `--group`."
            )
            return
        seen[result.sigma] = result


def _telling_unit(results: list[Result], ceiling: Ceiling) -> Unit:
    """Sigmas, if the columns of a table have different ones and no radius was given in another.

    Runs under different noise are not compared in sigmas, which would flatter the weaker noise.
    """
    has_stopping_radii = any(result.stopped_at for result in results)
    has_given_radius = has_stopping_radii or ceiling not in (None, "lowest")
    if has_given_radius or not all(result.ruler.prefers_sigmas for result in results):
        return "inputs"
    return "sigmas" if _have_same_sigmas(results) else "inputs"


def _have_same_sigmas(results: list[Result]) -> bool:
    first, *others = (sigmas_of(result.ruler.known_noise()) for result in results)
    return all(np.array_equal(first, other) for other in others)


def _check_same_sigmas(pools: list[list[Entry]]) -> None:
    """For entries that go into one figure."""
    if not all(_have_same_sigmas(all_results(pool)) for pool in pools):
        raise ValueError(
            "The runs have different noise, so a radius in sigmas is another distance for each. "
            "For an envelope or a baseline, use the units of the inputs or a column's allowance."
        )


def _in_unit(entries: list[Entry], unit: Unit) -> list[Entry]:
    if unit == "inputs":
        return entries
    return [
        entry._replace(results=[ConvertedResult.of(result, unit) for result in entry.results])
        for entry in entries
    ]


def _at_common_ceilings(entries: list[Entry], ceiling: Ceiling) -> list[Entry]:
    """Cuts the radii in each block of `by_sigma` to one ceiling, if the caller asked for that."""
    if ceiling is None:
        return entries
    at_sigma = {
        block[0].sigma: common_ceiling(all_results(block), ceiling) for block in by_sigma(entries)
    }
    return [
        entry._replace(results=[result.capped(at_sigma[entry.sigma]) for result in entry.results])
        for entry in entries
    ]
