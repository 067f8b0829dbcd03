"""Files that are written whole or not at all."""

import contextlib
import errno
import os
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

PathLike = str | os.PathLike
_IDLE_SECONDS = 600  # After this, a partial file without a lock counts as abandoned.


@contextlib.contextmanager
def writing(path: PathLike, comfort: str) -> Iterator[None]:
    """Names the file in an error from the disk, and says what is still safe."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror}. {comfort}") from error


def write_atomically(path: PathLike, data: bytes) -> None:
    """Replaces the file in one step, once the data is on the disk."""
    path = Path(path)
    with writing(path, "Any earlier file of that name is intact."):
        path.parent.mkdir(parents=True, exist_ok=True)
        clear_partials(path)
        while not _try_to_replace(path, data):
            pass


def _try_to_replace(path: Path, data: bytes) -> bool:
    """False if another writer cleared the partial file, as one that cannot see its lock may."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(8)}.partial")
    partial.touch(exist_ok=False)
    try:
        with open(partial, "r+b") as file:
            with contextlib.suppress(OSError):  # Not every file system has locks.
                filelock.lock_descriptor(file.fileno(), blocking=False)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE) and not partial.exists():
            return False
        raise
    finally:
        partial.unlink(missing_ok=True)
    return True


def clear_partials(path: Path) -> None:
    """Deletes what killed writers of this file left behind. What cannot be deleted stays."""
    # Release 0.1.0 puts its process number in the name, and takes no lock.
    pattern = re.compile(rf"\.{re.escape(path.name)}\.(?:(?P<locks>[0-9a-f]{{16}})|\d+)\.partial")
    for partial in path.parent.glob(".*.partial"):
        if match := pattern.fullmatch(partial.name):
            with contextlib.suppress(OSError):
                if _is_abandoned(partial, locks=bool(match["locks"])):
                    partial.unlink()


def _is_abandoned(partial: Path, locks: bool) -> bool:
    if locks:
        with contextlib.suppress(OSError), open(partial, "r+b") as file:
            return filelock.lock_descriptor(file.fileno(), blocking=False)
    return time.time() - partial.stat().st_mtime > _IDLE_SECONDS
