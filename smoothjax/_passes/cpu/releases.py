"""The releases of JAX whose code for a CPU has been tested, and a notice for users of the others.

An unlisted release is taken to have every known fault, and oneDNN is not trusted on it. Its results
are as sound, but slower.
"""

import functools

import jax
import jaxlib.version

from smoothjax._validation import warn

# On these, oneDNN is right for what `onednn` and `matrix_units` let through, and maxima keep a NaN.
# A new one must pass `tests/backend` and `tests/guards` with `--as-shipped` once it is listed.
TESTED_RELEASES = ("0.12.1",)
IS_TESTED = jax.__version__ in TESTED_RELEASES and jaxlib.version.__version__ == jax.__version__


@functools.cache  # So that it is said once in a process.
def tell_of_slower_path() -> None:
    warn(
        f"With JAX {jax.__version__} and jaxlib {jaxlib.version.__version__}, this model takes a "
        "slower path on a CPU. Its results are as sound. For the faster one, install version "
        f"{TESTED_RELEASES[-1]} of both, which needs Python 3.12, or update smoothjax."
    )
