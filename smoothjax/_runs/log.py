"""Writing a log so that no finished row is ever lost.

Rows are appended and synced to the disk, so a kill can tear only the last line. Everything else is
replaced in one step. To resume, `open_log` takes the lock, reads what is stored, checks it against
the new call and the model, and only then writes the log afresh, without any torn line.
"""

import contextlib
import dataclasses
import io
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from smoothjax._devices.hosts import from_first_process, on_first_process
from smoothjax._files.atomic import append_safely, clear_partials, write_atomically
from smoothjax._files.formats import Format
from smoothjax._files.locks import locked
from smoothjax._runs.begun import begun_path
from smoothjax._runs.columns import header, lines
from smoothjax._runs.reading import parse_log
from smoothjax._runs.run import Run
from smoothjax._runs.selecting import at_indices, joined, take
from smoothjax._runs.settings import (
    FOR_READERS,
    RUN_FORMAT,
    Settings,
    read_settings,
    settings_path,
    write_settings,
)
from smoothjax._validation import warn

_WAITING_FORMAT = Format("smoothjax waiting rows", 1, {"settings": dict, "rows": list})
_HEADERS = tuple(header(version).encode() for version in (1, 2, 4))  # Version 3 added no column.
_REUSE = "To keep its rows, choose another path and pass this one as `reuse` or --reuse."


@dataclasses.dataclass
class Log:
    """The rows of a run so far. If it has a file, they are on the disk too.

    Rows enter the log in the order of the indices, so that an unfinished log is not biased towards
    inputs that stop early. One that is finished before its turn waits in a file of its own.

    Attributes:
        indices: Those of the finished log, in its order.
        rows: The rows that have entered the log.
        waiting: Rows that are finished before their turn.
        reused: Finished rows from another log. They wait for their turn too, but need no file.
    """

    indices: np.ndarray
    rows: Run
    waiting: Run
    reused: Run
    file: io.FileIO | None = None

    def append(self, rows: Run) -> None:
        """Takes finished rows, in any order."""
        waiting = joined([self.waiting, rows])
        at_hand = joined([waiting, self.reused])
        rest = self.indices[len(self.rows) :]
        before_first_gap = np.logical_and.accumulate(np.isin(rest, at_hand.index))
        ready = at_indices(at_hand, rest[before_first_gap])
        waiting = _without(waiting, ready)
        if self.file is not None:
            # The log comes first, so that a row leaves the waiting ones only once it is safe.
            append_safely(self.file, "".join(lines(ready)).encode())
            _write_waiting(Path(self.file.name), waiting)
        self.rows = joined([self.rows, ready])
        self.waiting = waiting

    def missing(self) -> np.ndarray:
        """The indices that are still to be certified."""
        rest = self.indices[len(self.rows) :]
        at_hand = np.concatenate([self.waiting.index, self.reused.index])
        return rest[~np.isin(rest, at_hand)]


def _write_waiting(log: Path, waiting: Run) -> None:
    path = _waiting_path(log)
    if not len(waiting):
        path.unlink(missing_ok=True)
        return
    settings = json.loads(settings_path(log).read_bytes())
    content = _WAITING_FORMAT.stamp({"settings": settings, "rows": lines(waiting)})
    write_atomically(path, json.dumps(content).encode())


class _Stored(NamedTuple):
    """What is on the disk: two tables as text, and the settings. All are empty for a new log."""

    rows: str
    waiting: str
    settings: dict[str, Any]


@contextlib.contextmanager
def open_log(
    path: Path | None, indices: np.ndarray, reused: Run, replay: Callable[[Run], str]
) -> Iterator[Log]:
    """Starts or resumes a log. Of several JAX processes, the first writes and tells the others.

    Args:
        reused: The run's name, noise and settings, with the rows that another log has supplied.
        replay: Says how the model contradicts some rows, if it does. Every process calls it.
    """
    blank = take(reused, indices[:0])
    log = Log(indices, rows=blank, waiting=blank, reused=reused)
    with contextlib.ExitStack() as stack:
        if path is not None:
            stored = _lock_and_read(path, Settings.of(blank.settings), stack)
            _resume(log, path, stored)
            all_rows = joined([log.rows, log.waiting])
            differ = replay(dataclasses.replace(all_rows, settings=stored.settings))

            def take_over() -> None:
                _refuse_change(path, differ)
                _rewrite(path, log.rows, stored.settings)
                log.file = stack.enter_context(open(path, "ab", buffering=0))

            on_first_process(take_over)
        log.append(blank)  # The reused rows whose turn it is enter the log.
        yield log


def _lock_and_read(path: Path, settings: Settings, stack: contextlib.ExitStack) -> _Stored:
    """Tells every process what is stored. The first holds the lock until the stack closes."""

    def read() -> _Stored:
        stack.enter_context(locked(path))
        return _read_stored(path, settings)

    return _Stored(*from_first_process(read))  # Between processes, it travels as a list.


def _resume(log: Log, path: Path, stored: _Stored) -> None:
    """Gives a log without rows the stored ones."""
    blank = log.rows
    if stored.settings:  # An earlier release may have stopped rows without deciding radius 0.
        settings = {**blank.settings, "stop": stored.settings["stop"]}
        blank = dataclasses.replace(blank, settings=settings)
    log.rows = _parsed(stored.rows, path, stored.settings, blank)
    # A kill between the two writes of `append` leaves rows in both files.
    log.waiting = _without(_waiting_rows(path, stored, blank, log.indices), log.rows)
    if not np.array_equal(log.rows.index, log.indices[: len(log.rows)]):
        raise ValueError(f"{path} was edited, so it cannot be resumed. {_REUSE}")


def _rewrite(path: Path, rows: Run, stored_settings: Mapping[str, Any]) -> None:
    """Replaces the log by a file that has the newest columns, and that no earlier writer holds."""
    write_atomically(path, _text(rows))
    # A log without behaviour gets ours, now that its votes have been checked.
    kept = stored_settings if stored_settings.get("behaviour") else rows.settings
    names = {name: rows.settings[name] for name in FOR_READERS if name in rows.settings}
    settings = Settings.of({**kept, **names})
    if stored_settings and not stored_settings.get("precision"):
        precision = Settings.of(stored_settings).precision_shown_by(Settings.of(rows.settings))
        settings = dataclasses.replace(settings, precision=precision)
    write_settings(path, settings)


def _text(run: Run) -> bytes:
    return (header() + "".join(lines(run))).encode()


def write_log(path: Path, run: Run) -> None:
    """Writes a whole run. A file that holds anything else is not replaced."""
    data = _text(run)
    with locked(path):
        check_nothing_is_lost(path, data, RUN_FORMAT)
        write_settings(path, Settings.of(run.settings))
        write_atomically(path, data)


def check_nothing_is_lost(path: Path, data: bytes, kind: Format) -> None:
    """Raises unless a log with this data can be written without replacing anything else."""
    if path.exists() and path.read_bytes() != data:
        raise ValueError(f"{path} exists, and is left as it is. Choose another path.")
    read_settings(path, kind)  # It refuses a .json file of that name that is not of this kind.


def _read_stored(path: Path, settings: Settings) -> _Stored:
    """Reads a log whose lock is held. It raises unless a run with these settings may resume it."""
    data = path.read_bytes() if path.exists() else b""
    stored_settings = read_settings(path)
    waiting = _read_waiting(path)
    if not path.exists():  # Whoever deletes a log wants a new start.
        begun_path(path).unlink(missing_ok=True)
    clear_partials(_waiting_path(path))
    clear_partials(settings_path(path))
    if _holds_nothing(data, waiting):
        _waiting_path(path).unlink(missing_ok=True)
        return _Stored(rows="", waiting="", settings={})
    if not stored_settings:
        raise ValueError(
            f"{path} exists without its settings, {settings_path(path).name}, so it cannot be "
            "resumed. It is left as it is: choose another path."
        )
    _refuse_change(path, Settings.of(stored_settings).changes(settings))
    if not data.replace(b"\r\n", b"\n").startswith(_HEADERS):
        raise ValueError(f"{path} was saved by another program, so it cannot be resumed. {_REUSE}")
    whole_lines = data[: data.rfind(b"\n") + 1]  # A kill may have torn the last one.
    return _Stored(whole_lines.decode(errors="replace"), waiting, stored_settings)


def _holds_nothing(data: bytes, waiting: str) -> bool:
    """Whether the log has at most its header, and no rows wait for it. Any run may then take it."""
    if waiting and data in _HEADERS:
        return False
    return any(titles.startswith(data) for titles in _HEADERS)


def _read_waiting(log: Path) -> str:
    """Rows that were left by another run, whose log has since been deleted, do not count."""
    path = _waiting_path(log)
    if not path.exists() or not settings_path(log).exists():
        return ""
    with _dispensable(path):
        content = _WAITING_FORMAT.parse(path.read_bytes(), path)
        if content["settings"] == json.loads(settings_path(log).read_bytes()):
            return header(content["settings"]["format_version"]) + "".join(content["rows"])
    return ""


def _waiting_rows(log: Path, stored: _Stored, blank: Run, indices: np.ndarray) -> Run:
    path = _waiting_path(log)
    with _dispensable(path):
        rows = _parsed(stored.waiting, path, stored.settings, blank)
        return take(rows, np.isin(rows.index, indices))
    return blank


@contextlib.contextmanager
def _dispensable(path: Path) -> Iterator[None]:
    """Turns damage to the waiting rows into a warning, and goes on after the block."""
    try:
        yield
    except (TypeError, ValueError):
        warn(f"{path} is damaged, so the inputs that waited there are certified again.")


def _parsed(text: str, path: Path, stored: Mapping[str, Any], blank: Run) -> Run:
    """The stored rows, which are checked now rather than at the end."""
    if text.count("\n") <= 1:  # At most a header.
        return blank
    rows, overstated = parse_log(text, path, stored, blank.noise)
    if overstated:
        raise ValueError(f"{overstated} So it cannot be resumed. {_REUSE}")
    return joined([blank, rows])


def _refuse_change(path: Path, differ: str) -> None:
    if differ:
        raise ValueError(
            f"{path} cannot be resumed, because these differ: {differ}. Repeat the first call, or "
            "choose another path. For more inputs or samples, also pass this one as `reuse`."
        )


def _without(run: Run, others: Run) -> Run:
    return take(run, ~np.isin(run.index, others.index))


def _waiting_path(log: Path) -> Path:
    return log.with_name(log.name + ".waiting")
