import errno
import re
import signal
import subprocess
import sys
import tempfile
from unittest import mock

import filelock
import pytest

from smoothjax._files import locks
from smoothjax._files.atomic import write_atomically
from smoothjax._files.locks import locked
from tests.storage.helpers import without_flock

KILLED_ELSEWHERE = """
import filelock, os, socket, sys
socket.gethostname = lambda: "another-node"
with filelock.SoftFileLease(sys.argv[1], lease_duration=1.0):
    os.kill(os.getpid(), 9)
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 1.0)
    return tmp_path / "new" / "run"


def test_a_second_writer_is_refused_under_any_name(path, tmp_path):
    lock = path.with_name(".run.lock")
    (tmp_path / "link").symlink_to(path)
    with locked(path):
        with pytest.raises(ValueError, match=re.escape(str(lock))), locked(tmp_path / "link"):
            pass
        with pytest.raises(filelock.Timeout):  # As release 0.1.0 asks for it.
            filelock.FileLock(lock, timeout=0).acquire()
    with pytest.raises(OSError, match=r"^mine$"), locked(path):
        raise OSError("mine")
    with locked(path):
        pass


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_one_run_follows_another(path, code):
    for _ in range(2):
        with without_flock(code), locked(path):
            assert path.with_name(".run.lease").exists()


def test_a_live_lease_keeps_out_even_a_host_with_flock(path):
    refused = pytest.raises(ValueError, match=r"another run.*\.run\.lease")
    with without_flock() as flock, locked(path):
        flock.side_effect = None
        with refused, pytest.warns(UserWarning, match="Waiting"), locked(path):
            pass


def test_the_lease_of_a_job_killed_on_another_host_is_taken_over(path):
    lease = path.with_name(".run.lease")
    job = subprocess.run([sys.executable, "-c", KILLED_ELSEWHERE, lease], check=False)
    assert job.returncode == -signal.SIGKILL
    with without_flock(), pytest.warns(UserWarning, match=r"Waiting.*\.run\.lease"), locked(path):
        assert "another-node" not in lease.read_text()


@pytest.mark.parametrize("taken", [True, False])
def test_no_file_is_replaced_after_a_lease_is_lost(path, taken):
    lease, other = path.with_name(".run.lease"), path.with_name("checkpoint")
    with without_flock(), locked(path):
        write_atomically(other, b"first")
        lease.unlink()
        if taken:
            lease.write_text("the claim of another job")
        with pytest.raises(ValueError, match=r"lost the lock file .*\.run\.lease"):
            write_atomically(other, b"late")
    assert other.read_bytes() == b"first" and not list(path.parent.glob("*.partial"))
    write_atomically(other, b"after the job")


def test_the_next_holder_clears_what_killed_writers_left(tmp_path):
    own, other = (tmp_path / f".{name}.{'a' * 16}.partial" for name in ("m[1]", "m[1].state"))
    own.touch(), other.touch()
    with locked(tmp_path / "m[1]"):
        assert not own.exists() and other.exists()


def test_an_unwritable_folder_is_found_despite_an_old_lock_file(path, monkeypatch):
    with locked(path):
        pass
    error = OSError(errno.EROFS, "Read-only file system")
    monkeypatch.setattr(tempfile, "TemporaryFile", mock.Mock(side_effect=error))
    with pytest.raises(OSError, match=r"Read-only.*\.run\.lock"), locked(path):
        pass


def test_another_failure_of_flock_is_not_passed_over(path):
    with without_flock(errno.EIO), pytest.raises(OSError, match=r"\.run\.lock"), locked(path):
        pass
