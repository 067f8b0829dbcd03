"""The log of an estimate: a line for each trail, with the settings beside it as for a run.

Trails are appended as they are finished, and a later line for an input replaces an earlier one. The
inputs that finish first are those that stopped early, so part of a log estimates nothing. The
settings therefore get their `effort` only once every trail is long enough for it. While a larger
budget is at work, the log still reads as the estimate with the smaller one.
"""

import contextlib
import dataclasses
import io
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from smoothjax._devices.hosts import from_first_process, on_first_process
from smoothjax._estimates.lines import HEADER, parse_trails, trail_lines
from smoothjax._estimates.plan import FULL_EFFORT, estimate_looks
from smoothjax._estimates.result import Estimate
from smoothjax._estimates.trails import Trails, concatenated
from smoothjax._files.atomic import append_safely, clear_partials, write_atomically
from smoothjax._files.formats import Format, differences, read_text
from smoothjax._files.locks import locked
from smoothjax._noise.base import rebuild_noise
from smoothjax._runs.begun import begun_path
from smoothjax._runs.log import check_nothing_is_lost
from smoothjax._runs.reading import run_name
from smoothjax._runs.settings import (
    REQUIRED_SETTINGS,
    Settings,
    read_settings,
    settings_path,
    write_stamped,
)
from smoothjax._runs.shards import GivenShard, plan_merge

_OWN_SETTINGS = {"radii": list, "pilot": list, "budget": int, "effort": int}
_FORMAT = Format("smoothjax estimate", 1, REQUIRED_SETTINGS | _OWN_SETTINGS)


class Journal:
    """The trails of an estimate so far. If it has a file, they are on the disk too."""

    def __init__(self, settings: dict[str, Any], trails: Trails, file: io.FileIO | None) -> None:
        self.settings = settings
        self._parts = [trails]
        self._file = file

    @property
    def trails(self) -> Trails:
        if len(self._parts) > 1:
            self._parts = [concatenated(self._parts).latest()]
        return self._parts[0]

    def append(self, trails: Trails) -> None:
        if self._file is not None:
            append_safely(self._file, trail_lines(trails).encode())
        self._parts.append(trails)

    def finish(self, indices: np.ndarray, **reached: Any) -> dict[str, Any]:
        """Declares these inputs finished for a budget and its effort. Returns the settings."""
        settings = self.settings | reached
        if self._file is not None:
            self._file.close()  # Windows replaces no file that is open.
            larger = max(self.settings, settings, key=lambda each: each["effort"])
            _write(Path(self._file.name), larger, self.trails.at(indices))
        return settings


@contextlib.contextmanager
def open_journal(
    path: Path | None, settings: Settings, radii: list[float], replay: Callable[[Trails], str]
) -> Iterator[Journal]:
    """Starts or resumes a log. Of several JAX processes, the first writes and tells the others.

    Args:
        replay: Says how the model contradicts some trails, if it does. Every process calls it.
    """
    new = settings.stored() | {"radii": radii, "pilot": [], "budget": 0, "effort": 0}
    if path is None:
        yield Journal(new, _no_trails(new), None)
        return
    with contextlib.ExitStack() as stack:

        def read() -> tuple[str, dict[str, Any]]:
            stack.enter_context(locked(path))
            return _read_to_resume(path, new)

        text, stored = from_first_process(read)
        trails = parse_trails(text, path, Settings.of(stored)) if text else _no_trails(new)
        _refuse_change(path, replay(trails))

        def take_over() -> io.FileIO:
            _write(path, stored, trails)  # Without any line that a kill has torn.
            return stack.enter_context(open(path, "ab", buffering=0))

        yield Journal(stored, trails, on_first_process(take_over))


def is_estimate_log(path: Path) -> bool:
    """Whether its settings say so, or without them its header."""
    try:
        return json.loads(settings_path(path).read_bytes())["format"] == _FORMAT.name
    except (OSError, KeyError, TypeError, ValueError):  # The readers explain what is wrong.
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.readline().split() == HEADER.encode().split()
    return False


def read_estimate(path: Path) -> Estimate:
    """The estimate with the largest budget that its log has finished."""
    settings = _stored_settings(path)
    if not settings["effort"]:
        raise ValueError(
            f"{path} is an unfinished estimate. The inputs that finish first are those that "
            "stopped early, so it gives no figures yet. Repeat the call that began it."
        )
    noise = rebuild_noise(settings["noise"])
    if noise is None:
        raise ValueError(
            f"{path} is an estimate under the noise family {settings['noise']['kind']}. Import "
            "that, and read the log again."
        )
    trails = parse_trails(_whole_lines(read_text(path)), path, Settings.of(settings))
    # A missing input is likely one that took long, and the others would be biased without it.
    num_finished = trails.is_finished(settings["effort"]).sum()
    expected = Settings.of(settings).num_rows
    if num_finished != expected or len(trails.indices) != expected:
        raise ValueError(
            f"{path} has lines for {num_finished:,} finished inputs, but its settings are for "
            f"{expected:,}. Repeat the call that made it."
        )
    return Estimate(name=run_name(path), noise=noise, settings=settings, _trails=trails)


def merge_estimates(shards: list[Estimate], path: Path | None) -> Estimate:
    """The estimate that one call would have given."""
    plan = plan_merge([GivenShard(shard.name, shard._settings, shard.index) for shard in shards])
    first = shards[0]
    for shard in shards:
        differ = differences(first.settings, shard.settings, ["budget", "radii"])
        if differ:
            raise ValueError(
                f"{first.name} and {shard.name} are not shards of one estimate, because these "
                f"differ: {differ}."
            )
    trails = concatenated([shards[place]._trails for place in plan.shard_order])
    own = {name: first.settings[name] for name in _OWN_SETTINGS}
    # Devices that round differently may have given the pilot a few other votes.
    own["effort"] = min(shard.settings["effort"] for shard in shards)
    merged = dataclasses.replace(
        first,
        name=run_name(path),
        settings=plan.settings.stored() | own,
        _trails=trails.take(plan.row_order),
    )
    if path is not None:
        with locked(path):
            check_nothing_is_lost(path, _log_bytes(merged._trails), _FORMAT)
            _write(path, merged.settings, merged._trails)
    return merged


def _read_to_resume(path: Path, new: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The text and the settings of a log whose lock is held. A log without trails is begun anew."""
    read_settings(path, _FORMAT)  # It refuses a file of that name that is no estimate's.
    clear_partials(settings_path(path))
    if not path.exists():  # Whoever deletes a log wants a new start.
        begun_path(path).unlink(missing_ok=True)
        return "", new
    text = read_text(path)
    if HEADER.startswith(text):
        return "", new
    stored = _stored_settings(path)
    _refuse_change(path, Settings.of(stored).changes(Settings.of(new)))
    _refuse_change(path, differences(stored, new, ["radii"]))
    return _whole_lines(text), stored


def _stored_settings(path: Path) -> dict[str, Any]:
    stored = read_settings(path, _FORMAT)
    if not stored:
        raise ValueError(
            f"{path} exists without its settings, {settings_path(path).name}, so it is no estimate "
            "that can be read or resumed. It is left as it is."
        )
    has_whole_pilot = all(isinstance(misses, int) for misses in stored["pilot"])
    has_radii = all(isinstance(radius, int | float) for radius in stored["radii"])
    if not (has_whole_pilot and has_radii and 0 <= stored["effort"] <= FULL_EFFORT):
        raise ValueError(f"{settings_path(path)} has a damaged `effort`, `pilot` or `radii`.")
    return {name: value for name, value in stored.items() if not name.startswith("format")}


def _write(path: Path, settings: Mapping[str, Any], trails: Trails) -> None:
    # The trails come first, since the settings vouch for them.
    write_atomically(path, _log_bytes(trails))
    write_stamped(path, _FORMAT.stamp(settings))


def _log_bytes(trails: Trails) -> bytes:
    return (HEADER + trail_lines(trails)).encode()


def _no_trails(settings: Mapping[str, Any]) -> Trails:
    return Trails.none(len(estimate_looks(settings["num_samples"])))


def _whole_lines(text: str) -> str:
    """Leaves out a last line that may be torn. A whole one ends in its time, with six decimals."""
    above, _, last = text.rpartition("\n")
    is_whole = len(last.rpartition(".")[2].strip()) == 6 and "." in last
    return text if is_whole else above + "\n"


def _refuse_change(path: Path, differ: str) -> None:
    if differ:
        raise ValueError(
            f"{path} cannot be resumed, because these differ: {differ}. Repeat the first call, "
            "with any budget, or choose another path."
        )
