"""Short, plain errors for failures on the device."""

import contextlib
from collections.abc import Iterator

import jax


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
