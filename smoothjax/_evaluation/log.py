"""Writing a log so that no finished row is ever lost."""

import contextlib
import dataclasses
import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from smoothjax._certification.certificate import Certificate
from smoothjax._display import format_radius
from smoothjax._evaluation.reading import COLUMNS
from smoothjax._evaluation.settings import RUN_FORMAT, read_settings, settings_path
from smoothjax._storage import Format, broadcast, check_unchanged, write_atomically, writing

HEADER = "\t".join(COLUMNS) + "\n"

_MUST_MATCH = (
    *("noise", "num_samples", "num_selection_samples", "alpha", "bound", "stop", "share_noise"),
    *("seed", "num_inputs", "indices", "inputs", "context", "labels", "weights"),
)
_WAITING_FORMAT = Format("smoothjax waiting rows", 1)
_COMFORT = "The finished rows are safe: the same call resumes once that is put right."


@dataclasses.dataclass(frozen=True)
class _Files:
    """The open log, and the settings that are stored beside it."""

    path: Path
    file: io.FileIO
    settings: Mapping[str, Any]

    def append(self, rows: Sequence[str]) -> None:
        data = "".join(rows).encode()
        with writing(self.path, _COMFORT):
            while data:
                data = data[self.file.write(data) :]
            os.fsync(self.file.fileno())

    def keep_waiting(self, rows: Sequence[str]) -> None:
        if rows:
            content = _WAITING_FORMAT.stamp({"settings": self.settings, "rows": rows})
            write_atomically(_waiting_path(self.path), json.dumps(content).encode())
        else:
            _waiting_path(self.path).unlink(missing_ok=True)


def format_rows(
    indices: np.ndarray, labels: np.ndarray, cert: Certificate, seconds: np.ndarray
) -> list[str]:
    """A line for each input of a certificate that is on the host."""
    return [
        f"{index}\t{label}\t{cert.prediction[i]}\t{format_radius(cert.radius[i], 6)}\t"
        f"{int(label == cert.prediction[i])}\t{seconds[i]:.6f}\t"
        f"{cert.count[i]}\t{cert.runner_up_count[i]}\t{cert.num_samples[i]}\tl{cert.norm:g}\n"
        for i, (index, label) in enumerate(zip(indices, labels, strict=True))
    ]


class Log:
    """The rows of a run so far. If it has a file, they are on the disk too.

    Rows enter the log in the order of the indices, so that an unfinished log is not biased towards
    inputs that stop early. One that is finished before its turn waits in a file of its own.
    """

    def __init__(self, indices: np.ndarray, rows: Sequence[str] = (), files: _Files | None = None):
        self.rows, self.waiting = list(rows), dict[str, str]()
        self._indices, self._files = indices, files

    def append(self, rows: Sequence[str]) -> None:
        """Takes finished rows, in any order."""
        before = self.waiting
        waiting, ready = before | {_index(row): row for row in rows}, []
        for index in map(str, self._indices[len(self.rows) :]):
            if index not in waiting:
                break
            ready.append(waiting.pop(index))
        if self._files is not None:
            self._files.append(ready)
            if waiting or before:
                self._files.keep_waiting(list(waiting.values()))
        self.rows, self.waiting = self.rows + ready, waiting

    def missing(self) -> np.ndarray:
        """The indices that are still to be certified."""
        rest = self._indices[len(self.rows) :]
        return rest[~np.isin(rest, list(map(int, self.waiting)))]

    def text(self, waiting: bool = False) -> str:
        return HEADER + "".join([*self.rows, *(self.waiting.values() if waiting else ())])


@contextlib.contextmanager
def open_log(path: Path | None, settings: Mapping[str, Any], indices: np.ndarray) -> Iterator[Log]:
    """Starts or resumes a log. Of several JAX processes, the first writes and tells the others."""
    with contextlib.ExitStack() as stack:
        log, failure = Log(indices), None
        if path is not None and jax.process_index() == 0:
            try:
                stack.enter_context(_lock(path))
                rows, waiting = _prepare(path, settings, indices)
                file = stack.enter_context(open(path, "ab", buffering=0))
                log = Log(indices, rows, files := _Files(path, file, read_settings(path)))
                rest = set(map(str, indices[len(rows) :]))
                log.append([row for row in waiting if _index(row) in rest])
                files.keep_waiting(list(log.waiting.values()))
            except (OSError, ValueError) as error:
                failure = error
        if path is not None and jax.process_count() > 1:
            log.rows, log.waiting, message = broadcast(
                [log.rows, log.waiting, failure and str(failure)]
            )
            failure = failure or (ValueError(message) if message else None)
        if failure is not None:
            raise failure
        yield log


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[None]:
    """The operating system holds the lock, and frees it however the process ends."""
    real = path.resolve()
    lock = filelock.FileLock(real.with_name(f".{real.name}.lock"), timeout=0)
    with writing(path, "Nothing was changed."), contextlib.suppress(filelock.Timeout):
        lock.acquire()
    if not lock.is_locked:
        raise ValueError(f"{path} is being written by another run. Wait, or choose another path.")
    try:
        yield
    finally:
        lock.release()


def _prepare(
    path: Path, settings: Mapping[str, Any], indices: np.ndarray
) -> tuple[list[str], list[str]]:
    """Returns the rows of the log and those that wait, and leaves the log ready for the next."""
    data = path.read_bytes() if path.exists() else b""
    stored = read_settings(path)
    waiting = _read_waiting(path, stored)
    if HEADER.encode().startswith(data) and not (waiting and data == HEADER.encode()):
        # No rows, so there is nothing to lose.
        stamped = json.dumps(RUN_FORMAT.stamp(settings), indent=2) + "\n"
        write_atomically(settings_path(path), stamped.encode())
        with writing(path, "Nothing was certified yet."):
            path.write_bytes(HEADER.encode())
        return [], []
    if not stored:
        raise ValueError(
            f"{path} exists without its settings, {settings_path(path).name}, so it cannot be "
            "resumed. It is left as it is: choose another path."
        )
    # Another release may trace the same model into other operations.
    traced_alike = stored["versions"] == settings["versions"]
    moved = not _nearly_equal(stored["logits"], settings["logits"])
    names = (*_MUST_MATCH, *["operations"] * traced_alike, *["logits"] * moved)
    check_unchanged(stored, settings, names, path)
    whole = data[: data.rfind(b"\n") + 1]
    header, *rows = whole.decode(errors="replace").replace("\r\n", "\n").splitlines(True) or [""]
    found = list(map(_index, rows))
    if header != HEADER or found != [str(index) for index in indices[: len(rows)]]:
        raise ValueError(
            f"{path} was edited or saved by another program, so it cannot be resumed. "
            "`read_run` may still open it."
        )
    if whole != data:
        os.truncate(path, len(whole))
    return rows, waiting


def _waiting_path(log: Path) -> Path:
    return log.with_name(log.name + ".waiting")


def _read_waiting(log: Path, settings: Mapping[str, Any]) -> list[str]:
    """Rows that were left by another run, whose log has since been deleted, do not count."""
    path = _waiting_path(log)
    content = _WAITING_FORMAT.parse(path.read_bytes(), path) if path.exists() else {}
    return content["rows"] if content.get("settings") == settings else []


def _index(row: str) -> str:
    return row.partition("\t")[0]


def _nearly_equal(old: list[float], new: list[float]) -> bool:
    """Allows for the rounding of another device, which may multiply in bfloat16."""
    return len(old) == len(new) and np.allclose(old, new, rtol=0, atol=0.03 * np.abs(old).max())
