"""Writing a log so that no finished row is ever lost."""

import contextlib
import dataclasses
import io
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from smoothjax._devices.hosts import broadcast, on_first_process
from smoothjax._files.atomic import check_leases, clear_partials, write_atomically, writing
from smoothjax._files.formats import Format
from smoothjax._files.locks import locked
from smoothjax._runs.begun import begun_path
from smoothjax._runs.columns import header, lines
from smoothjax._runs.reading import parse_log
from smoothjax._runs.run import Run, at_indices, joined, take
from smoothjax._runs.settings import Settings, read_settings, settings_path, write_settings
from smoothjax._validation import warn

_WAITING_FORMAT = Format("smoothjax waiting rows", 1, {"settings": dict, "rows": list})
_SAFE = "The finished rows are safe. Fix the problem, and repeat the call to resume."
_REUSE = "To keep its rows, choose another path and pass this one as `reuse` or --reuse."


@dataclasses.dataclass
class Log:
    """The rows of a run so far. If it has a file, they are on the disk too.

    Rows enter the log in the order of the indices, so that an unfinished log is not biased towards
    inputs that stop early. One that is finished before its turn waits in a file of its own.

    Attributes:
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
        at_hand, rest = joined([waiting, self.reused]), self.indices[len(self.rows) :]
        ready = at_indices(at_hand, rest[: np.r_[np.isin(rest, at_hand.index), False].argmin()])
        waiting = _without(waiting, ready)
        if self.file is not None:
            _store(self.file, ready, waiting)
        self.rows, self.waiting = joined([self.rows, ready]), waiting

    def missing(self) -> np.ndarray:
        """The indices that are still to be certified."""
        rest = self.indices[len(self.rows) :]
        return rest[~np.isin(rest, np.r_[self.waiting.index, self.reused.index])]


def _store(file: io.FileIO, ready: Run, waiting: Run) -> None:
    data, path = "".join(lines(ready)).encode(), Path(file.name)
    check_leases()
    with writing(path, _SAFE):
        while data:
            data = data[file.write(data) :]
        os.fsync(file.fileno())
    if len(waiting):
        content = {"settings": json.loads(settings_path(path).read_bytes()), "rows": lines(waiting)}
        write_atomically(_waiting_path(path), json.dumps(_WAITING_FORMAT.stamp(content)).encode())
    else:
        _waiting_path(path).unlink(missing_ok=True)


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
    log = Log(indices, blank, blank, reused)
    with contextlib.ExitStack() as stack:

        def read(path: Path) -> tuple[list[str], dict[str, Any]]:
            stack.enter_context(locked(path))
            return _read_stored(path, Settings.of(blank.settings))

        def take_over(path: Path, stored: Mapping[str, Any], differ: str) -> None:
            _refuse_change(path, differ)
            # The new file has the newest columns, and no earlier writer holds it open.
            write_atomically(path, _text(log.rows))
            # A log without behaviour gets ours, now that its votes have been checked.
            kept = stored if stored.get("behaviour") else log.rows.settings
            write_settings(path, Settings.of(kept))
            log.file = stack.enter_context(open(path, "ab", buffering=0))

        if path is not None:
            found: Any = on_first_process(lambda: read(path))
            (text, waiting), stored = broadcast(found) if jax.process_count() > 1 else found
            if stored:  # An earlier release may have stopped rows without deciding radius 0.
                blank = dataclasses.replace(
                    blank, settings={**blank.settings, "stop": stored["stop"]}
                )
            log.rows = _parsed(text, path, stored, blank)
            log.waiting = _without(_waiting_rows(waiting, path, stored, blank, indices), log.rows)
            if not np.array_equal(log.rows.index, indices[: len(log.rows)]):
                raise ValueError(f"{path} was edited, so it cannot be resumed. {_REUSE}")
            differ = replay(dataclasses.replace(joined([log.rows, log.waiting]), settings=stored))
            on_first_process(lambda: take_over(path, stored, differ))
        log.append(blank)
        yield log


def _text(run: Run) -> bytes:
    return (header() + "".join(lines(run))).encode()


def write_log(path: Path, run: Run) -> None:
    """Writes a whole run. A file that holds anything else is not replaced."""
    data = _text(run)
    with locked(path):
        read_settings(path)  # It refuses a file of that name that is not ours.
        if path.exists() and path.read_bytes() != data:
            raise ValueError(f"{path} exists, and is left as it is. Choose another path.")
        write_settings(path, Settings.of(run.settings))
        write_atomically(path, data)


def _read_stored(path: Path, settings: Settings) -> tuple[list[str], dict[str, Any]]:
    """Returns the text of the log and of the rows that wait, and the settings that are stored."""
    data, stored = path.read_bytes() if path.exists() else b"", read_settings(path)
    waiting, headers = _read_waiting(path), tuple(header(v).encode() for v in (1, 2, 4))
    if not path.exists():  # Whoever deletes a log wants a new start.
        begun_path(path).unlink(missing_ok=True)
    for written in (_waiting_path(path), settings_path(path)):
        clear_partials(written)
    if any(titles.startswith(data) for titles in headers) and not (waiting and data in headers):
        _waiting_path(path).unlink(missing_ok=True)
        return ["", ""], {}
    if not stored:
        raise ValueError(
            f"{path} exists without its settings, {settings_path(path).name}, so it cannot be "
            "resumed. It is left as it is: choose another path."
        )
    _refuse_change(path, Settings.of(stored).changes(settings))
    if not data.replace(b"\r\n", b"\n").startswith(headers):
        raise ValueError(f"{path} was saved by another program, so it cannot be resumed. {_REUSE}")
    return [data[: data.rfind(b"\n") + 1].decode(errors="replace"), waiting], stored


def _read_waiting(log: Path) -> str:
    """Rows that were left by another run, whose log has since been deleted, do not count."""
    if not ((path := _waiting_path(log)).exists() and settings_path(log).exists()):
        return ""
    with _dispensable(path):
        content = _WAITING_FORMAT.parse(path.read_bytes(), path)
        if content["settings"] == json.loads(settings_path(log).read_bytes()):
            return header(content["settings"]["format_version"]) + "".join(content["rows"])
    return ""


def _waiting_rows(
    text: str, log: Path, stored: Mapping[str, Any], blank: Run, indices: np.ndarray
) -> Run:
    with _dispensable(path := _waiting_path(log)):
        rows = _parsed(text, path, stored, blank)
        return take(rows, np.isin(rows.index, indices))
    return blank


@contextlib.contextmanager
def _dispensable(path: Path) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError):
        warn(f"{path} is damaged, so the inputs that waited there are certified again.")


def _parsed(text: str, path: Path, stored: Mapping[str, Any], blank: Run) -> Run:
    """The stored rows, which are checked now rather than at the end."""
    if text.count("\n") <= 1:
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
