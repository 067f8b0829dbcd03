"""The sigma of a run: from its noise, or from its name if its radii confirm that."""

import dataclasses
import math
import re
from statistics import NormalDist

import numpy as np

from smoothjax._noise.gaussian import Gaussian
from smoothjax._runs.run import Run

_NAME = re.compile(
    r"(?P<method>.*?)(?:(?:^|[-_ /\\]+)(?:(?:sigma|noise)[-_= ]*)?)"
    r"(?P<sigma>\d+(?:\.\d+)?)(?:\.(?:tsv|csv|txt|log))?",
    re.IGNORECASE | re.DOTALL,
)
_SEED = re.compile(r"(^seed[-_= ]?\d+[-_ /\\]+|[-_ /\\]+seed[-_= ]?\d+)", re.IGNORECASE)
_SAYS_SIGMA = re.compile(r"(?:sigma|noise)[-_= ]*(\d+(?:\.\d+)?)", re.IGNORECASE)
# The radius of unanimous votes, in sigmas, for alpha = 0.001 and 1,000 to 1,000,000 samples.
_USUAL_CEILINGS = [NormalDist().inv_cdf(0.001 ** (1 / 10**power)) for power in (3, 4, 5, 6)]
_ROUNDING = 0.006  # Published radii have three significant digits.
_POSSIBLE = (0.5, 7)  # The largest radius of a log, in sigmas. 7 would take 10^12 samples.
_REMEDY = "State it with `read_run(path, sigma=...)` or `--sigma`."


def without_seed(name: str) -> str:
    """Turns `macer-0.25-seed2` or `macer/seed_2/noise_0.25` into the name that its seeds share."""
    return _SEED.sub("", name) or name


def split_name(name: str) -> tuple[str, float | None]:
    """Splits `macer-0.25` or `macer/sigma_0.25.tsv` into `macer` and what may be its sigma."""
    match = _NAME.fullmatch(without_seed(name))
    return (match["method"] or "run", float(match["sigma"])) if match else (name, None)


def known_sigma(run: Run) -> float | None:
    """The sigma, if it is one number that the noise states or that name and radii agree on."""
    if (scale := _stated_scale(run)) is not None:
        return _one_number(scale)
    named = split_name(run.name)[1]
    return named if named and _confirmed(run, named) else None


def with_sigma(run: Run, label: str) -> Run:
    """Gives a published log the sigma in its name or `label`. If unsure, it raises."""
    if run.settings:
        return run
    named = [sigma for name in (label, run.name) if (sigma := split_name(name)[1])]
    confirmed = next((sigma for sigma in named if _confirmed(run, sigma)), None)
    if run.noise is not None:
        if confirmed and (given := known_sigma(run)) and given != confirmed:
            raise ValueError(
                f"{run.name} was given the sigma {given:g}, but its name and its radii both say "
                f"{confirmed:g}. Leave out `sigma=` or `--sigma`, or give each log its own."
            )
        return run
    return dataclasses.replace(run, noise=Gaussian(confirmed or _unconfirmed(run, label, named)))


def _unconfirmed(run: Run, label: str, named: list[float]) -> float:
    if not named:
        raise ValueError(
            f"The sigma of {run.name} is unknown: its log has no settings, and its name does not "
            f"end in a sigma, as `macer-0.25` does. {_REMEDY}"
        )
    largest = run.radius.max(initial=0)
    for sigma in map(float, _SAYS_SIGMA.findall(f"{label} {run.name}")):
        if sigma in named and _POSSIBLE[0] <= largest / sigma <= _POSSIBLE[1]:
            return sigma
    raise ValueError(
        f"The sigma of {run.name} is unknown: its largest radius, {largest:.3g}, does not confirm "
        f"the {named[0]:g} in its name. {_REMEDY}"
    )


def _stated_scale(run: Run) -> np.ndarray | None:
    """The noise's scale. For a family that is not imported, that is its first stored field."""
    if run.noise is not None:
        return np.asarray(run.noise.scale_as_given)
    stored = run._settings.noise if run._settings else {}
    fields = [value for name, value in stored.items() if name != "kind"]
    return np.asarray(fields[0]) if fields else None


def _one_number(scale: np.ndarray) -> float | None:
    """The scale if it is one number. Six digits make float32's 0.12 equal the 0.12 in a name."""
    values = np.unique(scale)
    return float(f"{values[0]:.6g}") if len(values) == 1 else None


def _confirmed(run: Run, sigma: float) -> bool:
    """Whether the largest radius is that of unanimous votes at this sigma, in a usual run."""
    largest = run.radius.max(initial=0) / sigma
    return run.norm == 2 and any(
        math.isclose(largest, c, rel_tol=_ROUNDING) for c in _USUAL_CEILINGS
    )
