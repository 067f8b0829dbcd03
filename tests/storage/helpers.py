import errno
import fcntl
import os
from unittest import mock


def without_flock(code=errno.ENOSYS):
    return mock.patch.object(fcntl, "flock", side_effect=OSError(code, os.strerror(code)))
