"""Whether runs may be averaged as the seeds of one method.

Seeds are one experiment with other randomness. They must be comparable, or their mean describes no
method. They must be distinct, or their spread and the standard errors come out too small.
"""

from typing import NoReturn

import numpy as np

from smoothjax._files.formats import differences
from smoothjax._reports.pairing import common_indices
from smoothjax._reports.results import Result
from smoothjax._reports.sigmas import PUBLISHED_ROUNDING
from smoothjax._runs.selecting import positions_in
from smoothjax._runs.settings import Settings
from smoothjax._validation import warn

# Two runs that agree on so many different radii do not do so by chance.
_TELLING_RADII = 8
_ROUNDED_DIGITS = (4, 3, 2)  # After the point.
_RENAME = "Other methods need other names, from a dictionary or --name."


def check_comparable_seeds(method: str, seeds: list[Result]) -> None:
    """Requires that the runs were certified in the same way."""
    first = seeds[0]
    for seed in seeds:
        if seed.settings is not None and seed.settings.shard:
            other = seeds[1] if seed is first else first
            problem = "shards must be joined, with `merge_runs` or `smoothjax merge`."
            _refuse_seeds(method, seed, other, problem)
    for seed in seeds:
        problem = _other_procedure(first, seed)
        if problem:
            _refuse_seeds(method, first, seed, f"{problem}. {_RENAME}")

    _check_same_precision(method, seeds)

    # Of published logs, only the radii show that they took different numbers of samples.
    lowest = min(seeds, key=lambda seed: seed.ceiling)
    for seed in seeds:
        if seed.largest_radius > lowest.ceiling * (1 + PUBLISHED_ROUNDING):
            problem = f"only the second can certify radii above {lowest.ceiling:.3g}. {_RENAME}"
            _refuse_seeds(method, lowest, seed, problem)


def check_distinct_seeds(method: str, seeds: list[Result]) -> None:
    """Requires that no run is there twice, whole or in part, copied or computed again."""
    repeated = _with_the_same_rows(seeds) or _with_the_same_model(seeds, same_key=True)
    if repeated:
        _refuse_seeds(method, *repeated, "they are the same run. Leave one of them out.")
    recertified = _with_the_same_model(seeds, same_key=False)
    if recertified:
        one, other = recertified
        warn(
            f"{one.name} and {other.name} certify the same model with two keys. As seeds of "
            f"{method}, they show how the noise varies, and not how training does."
        )


def _check_same_precision(method: str, seeds: list[Result]) -> None:
    """A log that does not record its precision may stand only beside those in float32."""
    precisions = [seed.precision or "float32" for seed in seeds]
    for seed, precision in zip(seeds, precisions, strict=True):
        if precision == precisions[0]:
            continue
        if seed.precision and seeds[0].precision:
            problem = f"their precisions differ: {precisions[0]} and {precision}. {_RENAME}"
        else:
            problem = (
                f"one ran in {seed.precision or seeds[0].precision}, and the other's log does not "
                "say. Repeat the call that made it, which adds its precision."
            )
        _refuse_seeds(method, seeds[0], seed, problem)


def _other_procedure(first: Result, seed: Result) -> str:
    """Says how the runs were certified differently. It is empty if nothing shows that they were."""
    if (first.settings is None) != (seed.settings is None):
        bare = first if first.settings is None else seed
        return (
            f"{bare.name} has no settings, so it is a published log or has lost its .json file, "
            "and nothing shows that it is the same experiment"
        )
    procedure = first.procedure()
    found = differences(procedure, seed.procedure(), procedure)
    if not found and first.settings is not None and seed.settings is not None:
        found = first.settings.other_statistics(seed.settings)
    return f"these differ: {found}" if found else ""


def _with_the_same_rows(seeds: list[Result]) -> tuple[Result, Result] | None:
    """Two runs with the same answers on the inputs that all seeds have, if there are such."""
    indices = common_indices(seeds)
    if not len(indices):
        return None
    radii = np.array([seed.earned_radius()[positions_in(seed.index, indices)] for seed in seeds])
    times = np.nan_to_num([seed.time[positions_in(seed.index, indices)] for seed in seeds])
    # A spreadsheet may have rounded a copy. That moves a radius by at most half of its last digit.
    slack = np.zeros(len(seeds))
    for digits in _ROUNDED_DIGITS:
        is_rounded = (np.abs(radii - radii.round(digits)) < 1e-9).all(axis=1)
        slack[is_rounded] = 0.501 * 10.0**-digits

    for place, seed in enumerate(seeds):
        gaps = np.abs(radii[:place] - radii[place]).max(axis=1)
        if len(np.unique(radii[place])) >= _TELLING_RADII:
            is_copy = gaps <= np.maximum(slack[:place], slack[place])
        else:
            # Different models can agree on a few inputs, or on easy ones whose votes are
            # unanimous. Then only equal times show a copy.
            is_copy = (gaps == 0) & (times[:place] == times[place]).all(axis=1)
        if is_copy.any():
            return seeds[int(is_copy.argmax())], seed
    return None


def _with_the_same_model(seeds: list[Result], *, same_key: bool) -> tuple[Result, Result] | None:
    """Two runs of one model by their settings, whose votes may differ as devices round."""
    seen: dict[tuple[object, ...], list[tuple[Result, Settings]]] = {}
    for seed in seeds:
        settings = seed.settings
        if settings is None:
            continue
        key = settings.seed if same_key else None
        candidates = seen.setdefault((settings.weights, settings.operations, key), [])
        for other, theirs in candidates:
            # The weights behind a callback may have no fingerprint. The stored outputs tell such
            # models apart, but can be compared only on the same inputs.
            if settings.indices != theirs.indices or _same_outputs(settings, theirs):
                return other, seed
        candidates.append((seed, settings))
    return None


def _same_outputs(one: Settings, other: Settings) -> bool:
    return not one.changes(other, "seed", "share_noise", "num_selection_samples")


def _refuse_seeds(method: str, one: Result, other: Result, problem: str) -> NoReturn:
    raise ValueError(
        f"{method} has several runs at sigma {one.sigma:g}, such as {one.name} and {other.name}, "
        f"but they cannot count as its seeds: {problem}"
    )
