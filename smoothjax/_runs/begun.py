"""Keeping the votes of unfinished inputs, so that a kill loses only the last few seconds.

One input of a large model takes minutes, and inputs that share their noise all finish together. So
every little while, the engine's state of the inputs at work goes into a file beside the log. A
resumed run starts those inputs from there, and ends with the votes that it would have had anyway.

The file only saves time. If it is damaged, or is of another run or model, its inputs start again.
"""

import contextlib
import hashlib
import json
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from smoothjax._devices.hosts import from_first_process
from smoothjax._files.atomic import clear_partials, write_atomically
from smoothjax._files.formats import Format
from smoothjax._guards.rows import REFUSAL
from smoothjax._runs.behaviour import StoredVotes, replay
from smoothjax._runs.settings import Settings
from smoothjax._runs.setup import Setup
from smoothjax._sampling.job import Job
from smoothjax._sampling.stream import Sampled, Update
from smoothjax._validation import warn

SAVE_SECONDS = 20
_REPLAYED_INPUTS = 2
_FORMAT = Format("smoothjax begun inputs", 1, {"settings": dict, "inputs": list, "digest": str})

Entry = dict[str, Any]  # One input's arrays as lists, by their paths in a `Sampled`.


class Begun:
    """The inputs of a run that are part of the way through."""

    def __init__(
        self, path: Path | None, settings: Mapping[str, Any], entries: list[Entry]
    ) -> None:
        self._path = path
        self._settings = settings
        self._entries = {entry["numbers"]: entry for entry in entries}
        self._saved_at = time.monotonic()
        self._latest: Callable[[], Sampled] | None = None

    def resumed(self, fresh: Sampled) -> Sampled:
        """The same inputs, with each that is known here as far as it came."""
        arrays = {name: np.array(array) for name, array in _by_name(fresh).items()}
        for place, number in enumerate(fresh.numbers.tolist()):
            entry = self._entries.get(number)
            if entry is None or entry["start.position"] <= fresh.start.position[place]:
                continue
            # Another batch size may get another voter, which does not vouch for these votes.
            if arrays.keys() != entry.keys():
                continue
            for name in arrays:
                arrays[name][place] = entry[name]
        return jax.tree.unflatten(jax.tree.structure(fresh), arrays.values())

    def follow(self, update: Update) -> None:
        """Takes note of a slice, whose finished inputs are safe in the log."""
        if update.finished is not None:
            for number in update.finished.numbers.tolist():
                self._entries.pop(number, None)
        self._latest = update.unfinished
        if time.monotonic() - self._saved_at >= SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        if self._path is None or self._latest is None:
            return
        arrays = _by_name(self._latest())
        for place, number in enumerate(arrays["numbers"].tolist()):
            self._entries[number] = {name: array[place].tolist() for name, array in arrays.items()}
        entries = list(self._entries.values())
        content = {"settings": self._settings, "inputs": entries, "digest": _digest(entries)}
        write_atomically(self._path, json.dumps(_FORMAT.stamp(content)).encode())
        self._saved_at = time.monotonic()


@contextlib.contextmanager
def open_begun(log: Path | None, setup: Setup, settings: Mapping[str, Any]) -> Iterator[Begun]:
    """The begun inputs of a log whose lock is held. The file goes when the work is done."""
    if log is None:
        yield Begun(None, settings, [])
        return
    path = begun_path(log)
    entries = from_first_process(lambda: _read(path, settings))
    # The settings can miss a change behind a callback, which the votes themselves show.
    differ = replay(setup.job, setup.data, _stored_votes(entries, setup.job))
    if differ:
        warn(f"The inputs in {path} start again, because these differ: {differ}.")
        entries = []
    writes = jax.process_index() == 0
    begun = Begun(path if writes else None, settings, entries)
    try:
        yield begun
    except KeyboardInterrupt:
        begun.save()
        raise
    except ValueError as error:
        if writes and str(error) == REFUSAL:  # These votes are of a model that mixes its rows.
            path.unlink(missing_ok=True)
        raise
    if writes:
        path.unlink(missing_ok=True)


def begun_path(log: Path) -> Path:
    return log.with_name(log.name + ".begun")


def _read(path: Path, settings: Mapping[str, Any]) -> list[Entry]:
    clear_partials(path)
    if not path.exists():
        return []
    try:
        content = _FORMAT.parse(path.read_bytes(), path)
        stored = Settings.of(content["settings"])
        new = Settings.of(settings)
        if stored.changes(new) or stored.may_be_wider_than(new):
            return []
        # A log's counts can be checked against each other, but an input's best look so far cannot.
        if content["digest"] == _digest(content["inputs"]):
            return content["inputs"]
    except (KeyError, TypeError, ValueError):
        pass
    warn(f"{path} is damaged, so the inputs that were begun there start again.")
    return []


def _digest(entries: list[Entry]) -> str:
    return hashlib.sha256(json.dumps(entries).encode()).hexdigest()[:16]


def _stored_votes(entries: list[Entry], job: Job) -> list[StoredVotes]:
    """The votes for the chosen class of the inputs that have come furthest."""
    selection = int(job.question.stretches.selection)
    furthest_first = sorted(entries, key=lambda entry: -entry["start.position"])
    stored = []
    for entry in furthest_first[:_REPLAYED_INPUTS]:
        samples = entry["start.position"] - selection
        totals = entry["start.findings.totals"]
        # A question without a selection has no candidate, and its leader serves instead.
        chosen = entry.get("start.findings.notes.candidate", int(np.argmax(totals[:-1])))
        if samples > 0:
            votes = {chosen: totals[chosen]}
            stored.append(StoredVotes(entry["numbers"], votes, is_whole=False, num_samples=samples))
    return stored


def _by_name(sampled: Sampled) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves_with_path(sampled)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
