"""The terms of a run's guarantee: which kind of certificate it is, and what that rests on.

Only what the log records is stated as a fact. What an older log does not record is None, and the
page then says what would follow either way.
"""

import dataclasses
import hashlib
from typing import Any, Literal, Self

import numpy as np

from smoothjax._noise.base import is_built_in
from smoothjax._reports.results import ENTRIES_CLAIM, claim_of
from smoothjax._runs.run import Run
from smoothjax._runs.settings import Settings
from smoothjax._runs.tasks import task_named

_KeptApart = Literal["ensured", "promised", "audited", "unaudited", "unknown"]

_BEFORE_AUDITS = ("0.1.", "0.2.")  # These releases never ran a callback's rows again.
_NO_WEIGHTS = hashlib.sha256().hexdigest()[:16]  # The fingerprint of nothing.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Terms:
    """What the page must say about a run's certificates.

    Attributes:
        settings: None for a log that has none, such as a published one.
        top_k: The number of classes that the label is certified to stay among, if it is.
        family: The name of the noise family, if it is known.
        noise_fields: Each field of the noise, in words.
        is_own_family: Whether the noise, and so the proof of its radius, is the user's own.
        is_checked: Whether every radius was computed from its votes, or checked against them.
        stop: The rule for stopping early. It is `"unknown"` if rows stopped by a lost rule.
        has_clean_features: Whether some features get no noise.
        counts_entries: Whether an l0 radius counts each channel of a pixel as a feature.
        sees_weights: Whether the fingerprint of the weights covers any.
        rows: How each noisy copy was kept from affecting the others in its batch.
    """

    settings: Settings | None
    norm: float
    is_patch: bool
    top_k: int | None
    family: str | None
    noise_fields: dict[str, str]
    is_own_family: bool
    is_checked: bool
    stop: str
    has_clean_features: bool
    counts_entries: bool
    sees_weights: bool
    rows: _KeptApart

    @classmethod
    def of(cls, run: Run) -> Self:
        settings = run._settings
        fields = dict(settings.noise) if settings else {}
        family = fields.pop("kind", None)
        is_own_family = settings is not None and not is_built_in(type(run.noise))
        scale = next(iter(fields.values()), None)
        is_top_k = task_named(run.task).predicts_label
        return cls(
            settings=settings,
            norm=run.norm,
            is_patch=task_named(run.task).exact,
            top_k=int(str(run.task).removeprefix("top-")) if is_top_k else None,
            family=family,
            noise_fields={name: _in_words(value) for name, value in fields.items()},
            is_own_family=is_own_family,
            is_checked=_is_checked(run),
            stop=run._stop_text.split()[0],
            has_clean_features=isinstance(scale, list) and bool(np.any(np.asarray(scale) == 0)),
            counts_entries=claim_of(run.task, run.noise) == ENTRIES_CLAIM,
            sees_weights=settings is not None and settings.weights != _NO_WEIGHTS,
            rows=_how_rows_were_kept_apart(settings),
        )


def _in_words(value: Any) -> str:
    """A field of the noise, which may be a large array."""
    array = np.asarray(value)
    if array.size > 4 and array.dtype.kind in "iuf":
        return f"{array.size:,} values, from {array.min():,g} to {array.max():,g}"
    if array.dtype.kind == "f":
        return ", ".join(f"{entry:g}" for entry in array.flat)
    return ", ".join(map(str, array.flat))


def _is_checked(run: Run) -> bool:
    """A stopped log of version 1 lacks the counts of the look that gave each radius."""
    if run._task is None or run._look_samples is None:
        return False
    return bool(np.all((run._look_samples > 0) | (run.radius == 0)))


def _how_rows_were_kept_apart(settings: Settings | None) -> _KeptApart:
    if settings is None:
        return "unknown"
    if settings.independent_rows:
        return "promised"
    if settings.calls_out is False:
        return "ensured"
    if str(settings.versions.get("smoothjax")).startswith(_BEFORE_AUDITS):
        return "unaudited"
    return "audited"
