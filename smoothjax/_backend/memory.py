"""Refusing sizes that a device cannot hold, before the operating system kills the process."""

import contextlib
import os
from collections.abc import Iterator

import jax

from smoothjax._backend.tuning import tuning_for


def memory_shortage(needed: int, device: jax.Device | None) -> str | None:
    """A phrase for an error message if `needed` bytes exceed all the device's memory, or None."""
    memory = tuning_for(device, traced=True).memory
    if memory is None and (device.platform if device else jax.default_backend()) == "cpu":
        memory = _host_memory()
    if memory is None or needed <= memory:
        return None
    return f"needs {needed / 1e9:,.1f} GB, but the device has {memory / 1e9:,.1f} GB"


def _host_memory() -> int | None:
    if not hasattr(os, "sysconf"):
        return None
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


class OutOfMemory(jax.errors.JaxRuntimeError):
    """JAX's own error, cut to the one line that says what to do."""


@contextlib.contextmanager
def explained(rows: int) -> Iterator[None]:
    """Explains running out of memory in code that runs a model on batches of `rows` rows."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "KeyboardInterrupt" in str(error):  # Ctrl-C arrived inside a callback.
            raise KeyboardInterrupt from None
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise OutOfMemory(
            f"RESOURCE_EXHAUSTED: The device ran out of memory with {rows:,} rows in a model call. "
            "Lower `batch_size` (`--batch-size` on the command line)."
        ) from None
