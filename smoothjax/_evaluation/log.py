"""Writing a log so that no finished row is ever lost."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
from jax.experimental import multihost_utils

from smoothjax._certification.certificate import Certificate
from smoothjax._display import format_radius
from smoothjax._evaluation.reading import COLUMNS
from smoothjax._evaluation.settings import RUN_FORMAT, read_settings, settings_path
from smoothjax._storage import check_unchanged, write_atomically, writing

HEADER = "\t".join(COLUMNS) + "\n"

_MUST_MATCH = (
    *("noise", "num_samples", "num_selection_samples", "alpha", "bound", "stop", "share_noise"),
    *("seed", "num_inputs", "indices", "inputs", "labels", "weights"),
)
_COMFORT = "The finished rows are safe: the same call resumes once that is put right."


def format_rows(
    indices: np.ndarray, labels: np.ndarray, cert: Certificate, seconds: float
) -> list[str]:
    """A line for each input. They share the time in proportion to their samples."""
    prediction, radius, count, rival, used = jax.device_get(
        (cert.prediction, cert.radius, cert.count, cert.runner_up_count, cert.num_samples)
    )
    times = seconds * used / max(used.sum(dtype=np.int64), 1)
    return [
        f"{index}\t{label}\t{prediction[i]}\t{format_radius(radius[i], 6)}\t"
        f"{int(label == prediction[i])}\t{times[i]:.6f}\t"
        f"{count[i]}\t{rival[i]}\t{used[i]}\tl{cert.norm:g}\n"
        for i, (index, label) in enumerate(zip(indices, labels, strict=True))
    ]


class Log:
    """The rows of a run so far. If it has a file, they are on the disk too."""

    def __init__(self, rows: Sequence[str] = (), file: Any = None) -> None:
        self.rows, self._file = list(rows), file

    def append(self, rows: Sequence[str]) -> None:
        if self._file is not None:
            data = "".join(rows).encode()
            with writing(self._file.name, _COMFORT):
                while data:
                    data = data[self._file.write(data) :]
                os.fsync(self._file.fileno())
        self.rows += rows

    def text(self) -> str:
        return HEADER + "".join(self.rows)


@contextlib.contextmanager
def open_log(path: Path | None, settings: Mapping[str, Any], indices: np.ndarray) -> Iterator[Log]:
    """Starts or resumes a log. Of several JAX processes, the first writes and tells the others."""
    with contextlib.ExitStack() as stack:
        log, failure = Log(), None
        if path is not None and jax.process_index() == 0:
            try:
                stack.enter_context(_lock(path))
                rows = _prepare(path, settings, indices)
                log = Log(rows, stack.enter_context(open(path, "ab", buffering=0)))
            except (OSError, ValueError) as error:
                failure = error
        if path is not None and jax.process_count() > 1:
            log.rows, message = _broadcast([log.rows, failure and str(failure)])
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


def _prepare(path: Path, settings: Mapping[str, Any], indices: np.ndarray) -> list[str]:
    """Returns the finished rows, and leaves the file ready for the next."""
    data = path.read_bytes() if path.exists() else b""
    stored = read_settings(path)
    if HEADER.encode().startswith(data):  # No rows, so there is nothing to lose.
        stamped = json.dumps(RUN_FORMAT.stamp(settings), indent=2) + "\n"
        write_atomically(settings_path(path), stamped.encode())
        with writing(path, "Nothing was certified yet."):
            path.write_bytes(HEADER.encode())
        return []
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
    found = [row.partition("\t")[0] for row in rows]
    if header != HEADER or found != [str(index) for index in indices[: len(rows)]]:
        raise ValueError(
            f"{path} was edited or saved by another program, so it cannot be resumed. "
            "`read_run` may still open it."
        )
    if whole != data:
        os.truncate(path, len(whole))
    return rows


def _nearly_equal(old: list[float], new: list[float]) -> bool:
    """Allows for the rounding of another device, which may multiply in bfloat16."""
    return len(old) == len(new) and np.allclose(old, new, rtol=0, atol=0.03 * np.abs(old).max())


def _broadcast(value: Any) -> Any:
    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    shared = multihost_utils.broadcast_one_to_all(np.resize(data, size))
    return json.loads(np.asarray(shared, np.uint8).tobytes())
