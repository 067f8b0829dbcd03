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
from smoothjax._runs.columns import header, lines
from smoothjax._runs.reading import parse_log
from smoothjax._runs.run import Run, at_indices, joined, take
from smoothjax._runs.settings import (
    DATA,
    RUN_FORMAT,
    SAMPLING,
    STATISTICS,
    changes,
    parse_settings,
    read_settings,
    settings_path,
    write_settings,
)

_WAITING_FORMAT = Format("smoothjax waiting rows", 1, {"settings": dict, "rows": list})
_COMFORT = "The finished rows are safe. Fix the problem, and repeat the call to resume."


@dataclasses.dataclass(frozen=True)
class _Files:
    """The open log, and the settings that are stored beside it."""

    path: Path
    file: io.FileIO
    settings: Mapping[str, Any]

    def append(self, rows: Run) -> None:
        data = "".join(lines(rows)).encode()
        check_leases()
        with writing(self.path, _COMFORT):
            while data:
                data = data[self.file.write(data) :]
            os.fsync(self.file.fileno())

    def keep_waiting(self, rows: Run) -> None:
        if len(rows):
            text = lines(rows)
            content = _WAITING_FORMAT.stamp({"settings": self.settings, "rows": text})
            write_atomically(_waiting_path(self.path), json.dumps(content).encode())
        else:
            _waiting_path(self.path).unlink(missing_ok=True)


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
    files: _Files | None = None

    def append(self, rows: Run) -> None:
        """Takes finished rows, in any order."""
        waiting = joined([self.waiting, rows])
        at_hand, rest = joined([waiting, self.reused]), self.indices[len(self.rows) :]
        ready = at_indices(at_hand, rest[: np.r_[np.isin(rest, at_hand.index), False].argmin()])
        waiting = _without(waiting, ready.index)
        if self.files is not None:
            self.files.append(ready)
            self.files.keep_waiting(waiting)
        self.rows, self.waiting = joined([self.rows, ready]), waiting

    def missing(self) -> np.ndarray:
        """The indices that are still to be certified."""
        rest = self.indices[len(self.rows) :]
        return rest[~np.isin(rest, np.r_[self.waiting.index, self.reused.index])]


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
            for written in (_waiting_path(path), settings_path(path)):
                clear_partials(written)
            return _read_stored(path, blank.settings)

        def take_over(path: Path, stored: Mapping[str, Any], differ: str) -> None:
            if differ:
                raise _changed(path, differ)
            # A log without behaviour has just passed the best check there is, and gets this one.
            settings = stored if stored.get("behaviour") else RUN_FORMAT.stamp(blank.settings)
            # The new file has the newest columns, and no earlier writer holds it open.
            write_atomically(path, _text(log.rows))
            write_settings(path, settings)
            log.files = _Files(path, stack.enter_context(open(path, "ab", buffering=0)), settings)

        if path is not None:
            found: Any = on_first_process(lambda: read(path))
            texts, stored = broadcast(found) if jax.process_count() > 1 else found
            _resume(log, path, texts, stored)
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
        write_settings(path, run.settings)
        write_atomically(path, data)


def _read_stored(path: Path, settings: Mapping[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """Returns the text of the log and of the rows that wait, and the settings that are stored."""
    data, stored = path.read_bytes() if path.exists() else b"", read_settings(path)
    waiting, headers = _read_waiting(path, stored), (header(1), header())
    has_no_rows = any(titles.encode().startswith(data) for titles in headers)
    if has_no_rows and not (waiting and data.decode() in headers):
        _waiting_path(path).unlink(missing_ok=True)
        return ["", ""], {}
    if not stored:
        raise ValueError(
            f"{path} exists without its settings, {settings_path(path).name}, so it cannot be "
            "resumed. It is left as it is: choose another path."
        )
    if differ := changes(stored, settings, (*SAMPLING, *STATISTICS, *DATA, "shard")):
        alike = not changes(stored, settings, (*SAMPLING, "stop"))
        hint = " To keep this log's samples in a new one, pass it as `reuse` or --reuse."
        raise _changed(path, differ, hint * alike)
    text = data[: data.rfind(b"\n") + 1].decode(errors="replace").replace("\r\n", "\n")
    if not text.startswith(headers):
        raise _edited(path)
    return [text, waiting], stored


def _resume(log: Log, path: Path, texts: list[str], stored: Mapping[str, Any]) -> None:
    """Fills the log with the stored rows, which are checked now rather than at the end."""
    blank, parts = take(log.rows, log.indices[:0]), []
    for text, file in zip(texts, (path, _waiting_path(path)), strict=True):
        if text.count("\n") <= 1:
            parts.append(blank)
            continue
        rows, overstated = parse_log(text, file, stored, blank.noise)
        if overstated:
            raise ValueError(
                f"{overstated} So it cannot be resumed. To keep its rows, choose another path and "
                "pass this one as `reuse`."
            )
        parts.append(joined([blank, rows]))
    log.rows, log.waiting = parts[0], _without(parts[1], parts[0].index)
    if not np.array_equal(log.rows.index, log.indices[: len(log.rows)]):
        raise _edited(path)


def _changed(path: Path, differ: str, hint: str = "") -> ValueError:
    return ValueError(
        f"{path} cannot be resumed, because these differ: {differ}. "
        f"Repeat the first call, or choose another path.{hint}"
    )


def _edited(path: Path) -> ValueError:
    return ValueError(
        f"{path} was edited or saved by another program, so it cannot be resumed. To keep its "
        "rows, choose another path and pass this one as `reuse`."
    )


def _without(run: Run, indices: np.ndarray) -> Run:
    return take(run, ~np.isin(run.index, indices))


def _waiting_path(log: Path) -> Path:
    return log.with_name(log.name + ".waiting")


def _read_waiting(log: Path, settings: Mapping[str, Any]) -> str:
    """Rows that were left by another run, whose log has since been deleted, do not count."""
    if not (path := _waiting_path(log)).exists():
        return ""
    content = _WAITING_FORMAT.parse(path.read_bytes(), path)
    if parse_settings(json.dumps(content["settings"]), path) != settings:
        return ""
    return header(settings["format_version"]) + "".join(content["rows"])
