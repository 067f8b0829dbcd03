"""Keeping a second writer away from a file, on any file system.

Where it can, the operating system holds a lock. Some clusters' file systems have none. There a
writer holds a lease: a file that it keeps renewing, and that another may take over once it stops.
"""

import contextlib
import errno
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from smoothjax._files.atomic import LEASES, PathLike, clear_partials, writing
from smoothjax._validation import warn

_NO_FLOCK = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP}
_LEASE_SECONDS = 30.0  # Writers that disagree on this refuse each other's leases.


@contextlib.contextmanager
def locked(path: PathLike) -> Iterator[None]:
    """Makes the caller the only writer of `path`, and makes its folder if there is none.

    The operating system holds the lock `.<name>.lock`, and frees it however the process ends. On a
    file system without `flock`, the file `.<name>.lease` takes its place. A suspended job
    can lose that lease, and `write_atomically` then raises.

    Raises:
        ValueError: If another writer holds the file.
        OSError: If the folder cannot be written.
    """
    real = Path(path).expanduser().resolve()
    lock = real.with_name(f".{real.name}.lock")
    lease = real.with_name(f".{real.name}.lease")
    with contextlib.ExitStack() as stack:
        with writing(path, f"Its folder and the lock file {lock} must be writable."):
            real.parent.mkdir(parents=True, exist_ok=True)
            # Tries the folder now. An old lock file would open even if nothing new can be made.
            tempfile.TemporaryFile(dir=real.parent).close()
            # filelock's own fallback never frees the lock of a job that died on another host.
            native = filelock.FileLock(lock, fallback_to_soft=False)
            try:
                stack.enter_context(_acquire(native, path, seconds=0))
            except OSError as error:
                if error.errno not in _NO_FLOCK:
                    raise
        # A lease may also be held by another host, which mounts the folder without `flock`.
        if not native.is_locked or lease.exists():
            with writing(path, f"The lock file {lease} must be writable."):
                stack.enter_context(_take_lease(lease, path))
                LEASES[lease] = lease.read_bytes()
                stack.callback(LEASES.pop, lease)
        clear_partials(real)
        yield


def _take_lease(file: Path, path: PathLike) -> filelock.AcquireReturnProxy:
    """A live holder keeps renewing its lease, so one that stays unchanged is taken over."""
    lease = filelock.SoftFileLease(file, lease_duration=_LEASE_SECONDS)
    with contextlib.suppress(filelock.Timeout):
        return lease.acquire(timeout=0)
    patience = 1.5 * _LEASE_SECONDS
    warn(f"Waiting up to {patience:.0f} seconds to see whether the run that holds {file} is alive.")
    return _acquire(lease, path, patience)


def _acquire(
    lock: filelock.BaseFileLock, path: PathLike, seconds: float
) -> filelock.AcquireReturnProxy:
    try:
        return lock.acquire(timeout=seconds)
    except filelock.Timeout:
        raise ValueError(
            f"{path} is being written by another run, which holds the lock file {lock.lock_file}. "
            "Wait, or choose another path. If no run is going, delete the lock file."
        ) from None
