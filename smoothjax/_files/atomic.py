"""Files that are written whole or not at all, and only by a job that still holds its leases."""

import contextlib
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike
LEASES: dict[Path, bytes] = {}  # The lease files that this process took, with what it wrote there.


@contextlib.contextmanager
def writing(path: PathLike, comfort: str) -> Iterator[None]:
    """Names the file in an error from the disk, and says what is still safe."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror}. {comfort}") from error


def check_leases() -> None:
    """Raises if another job has taken over a file of this one. Call it before each write."""
    for file, claim in list(LEASES.items()):
        with contextlib.suppress(FileNotFoundError):
            if file.read_bytes() == claim:
                continue
        raise ValueError(
            f"This job has lost the lock file {file}, as happens while one is suspended, so it "
            "writes nothing more. Another may have taken over. Repeat the call to go on."
        )


def write_atomically(path: PathLike, data: bytes) -> None:
    """Replaces the file in one step, once the data is on the disk."""
    real = Path(path).expanduser().resolve()
    partial = real.with_name(f".{real.name}.{secrets.token_hex(8)}.partial")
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


def clear_partials(path: Path) -> None:
    """Deletes what earlier writers of this file left unfinished. The caller holds its lock."""
    real = path.resolve()
    for partial in real.parent.glob(f".{glob.escape(real.name)}.{'[0-9a-f]' * 16}.partial"):
        partial.unlink(missing_ok=True)
