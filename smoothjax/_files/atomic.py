"""Files that are written whole or not at all, and only by a job that still holds its leases.

The data goes to a hidden partial file in the same folder, which is then renamed. A kill therefore
leaves the old file or the new one. `locks.py` says what a lease is.
"""

import contextlib
import glob
import io
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike
LEASES: dict[Path, bytes] = {}  # The lease files that this process took, with what it wrote there.
_TOKEN_BYTES = 8  # Of the random part of a partial file's name.


@contextlib.contextmanager
def writing(path: PathLike, comfort: str) -> Iterator[None]:
    """Names the file in an error from the disk, and says what is still safe."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror}. {comfort}") from error


def check_leases() -> None:
    """Raises if another job has taken over a file of this one. Call it before each write."""
    for file, claim in list(LEASES.items()):  # A copy, since another thread may take a lease.
        if not _holds(file, claim):
            raise ValueError(
                f"This job has lost the lock file {file}, as happens while one is suspended, so it "
                "writes nothing more. Another may have taken over. Repeat the call to go on."
            )


def _holds(file: Path, claim: bytes) -> bool:
    try:
        return file.read_bytes() == claim
    except FileNotFoundError:
        return False


def write_atomically(path: PathLike, data: bytes) -> None:
    """Replaces the file in one step, once the data is on the disk."""
    real = Path(path).expanduser().resolve()  # So that a link stays a link.
    partial = real.with_name(f".{real.name}.{secrets.token_hex(_TOKEN_BYTES)}.partial")
    with writing(path, "Any earlier file of that name is intact."):
        real.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "xb") as file:
                if real.exists():
                    with contextlib.suppress(OSError):  # Not every file system has permissions.
                        shutil.copymode(real, partial)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            # A job that takes over after this check deletes the partial file, so the rename fails.
            check_leases()
            os.replace(partial, real)
        finally:
            partial.unlink(missing_ok=True)


def append_safely(file: io.FileIO, data: bytes) -> None:
    """Adds to a log, and returns once the data is on the disk."""
    check_leases()
    comfort = "The finished rows are safe. Fix the problem, and repeat the call to resume."
    with writing(Path(file.name), comfort):
        while data:  # A file without a buffer may take only a part.
            written = file.write(data)
            data = data[written:]
        os.fsync(file.fileno())


def clear_partials(path: Path) -> None:
    """Deletes what earlier writers of this file left unfinished. The caller holds its lock."""
    real = path.resolve()
    any_token = "[0-9a-f]" * (2 * _TOKEN_BYTES)
    for partial in real.parent.glob(f".{glob.escape(real.name)}.{any_token}.partial"):
        partial.unlink(missing_ok=True)
