"""Refusing sizes that a device cannot hold, before the operating system kills the process.

An accelerator reports its memory. A CPU's is the least of the limits that the system sets. Where a
size cannot be known beforehand, `explained` turns the backend's error into one that names the cure.
"""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import jax
from jax.sharding import Mesh

from smoothjax._backend.tuning import tuning_for
from smoothjax._devices.layout import home_device
from smoothjax._program.foreign import own_error
from smoothjax._validation import is_compiling, warn

# What XLA says, and PyTorch on a GPU and on a CPU.
_EXHAUSTED = re.compile("RESOURCE_EXHAUSTED|[Oo]ut of memory|DefaultCPUAllocator|bad_alloc")


def memory_shortage(needed: int, device: jax.Device | None) -> str | None:
    """A phrase for an error message if `needed` bytes exceed all the device's memory, or None."""
    memory = tuning_for(device, traced=True).memory
    platform = device.platform if device else jax.default_backend()
    if memory is None and platform == "cpu":
        memory = _host_memory()
    if memory is None or needed <= memory:
        return None
    return f"needs {needed / 1e9:,.1f} GB, but the device has {memory / 1e9:,.1f} GB"


class Room(NamedTuple):
    """Where a call must hold what it keeps of each input.

    Attributes:
        traced: Whether the call is being compiled, perhaps for another machine.
    """

    num_inputs: int
    device: jax.Device | None
    traced: bool

    @classmethod
    def of(cls, inputs: jax.Array, mesh: Mesh | None) -> Self:
        return cls(len(inputs), home_device(inputs, mesh), is_compiling())

    def check(self, bytes_per_input: int, *, caller: str, advice: str) -> None:
        """Raises at a shortage. A traced call only warns."""
        shortage = memory_shortage(self.num_inputs * bytes_per_input, self.device)
        if shortage is None:
            return
        message = f"{caller} {shortage}: {advice}"
        if not self.traced:
            raise ValueError(message)
        warn(message)


def _host_memory() -> int | None:
    """The least of the machine's memory, the process's `ulimit` and its cgroups' limits."""
    if sys.platform == "win32":
        return None
    import resource  # Windows has none.

    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    limits.extend(_cgroup_limits(Path("/")))
    return min(limit for limit in limits if limit > 0)  # No limit is given as -1.


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Those of a container or of a cluster's job. The limit of every enclosing group holds too."""
    groups = root / "proc/self/cgroup"
    if not groups.exists():
        return
    for line in groups.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # Versions 1 and 2.
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # It is hidden, or it says "max".
                yield int((root / "sys/fs/cgroup" / controllers / level / name).read_text())


class OutOfMemory(jax.errors.JaxRuntimeError):
    """JAX's own error, cut to the one line that says what to do."""


@contextlib.contextmanager
def explained(rows: int) -> Iterator[None]:
    """Encloses code that runs a model on batches of `rows` rows.

    It explains running out of memory, and gives back what a model has raised inside a callback.
    """
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if "KeyboardInterrupt" in str(error):  # Ctrl-C arrived inside a callback.
            raise KeyboardInterrupt from None
        if _EXHAUSTED.search(str(error)):
            raise OutOfMemory(
                f"RESOURCE_EXHAUSTED: The device ran out of memory with {rows:,} rows in a model "
                "call. Lower `batch_size` (`--batch-size` on the command line)."
            ) from None
        own = own_error(error)
        if own is None or own is error:
            raise
        with contextlib.suppress(jax.errors.JaxRuntimeError, ExceptionGroup):
            jax.effects_barrier()  # Or JAX would raise the failure once more, when Python exits.
        raise own from own.__cause__
