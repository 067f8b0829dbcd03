"""Refusing sizes that a device cannot hold, before the operating system kills the process."""

import os

import jax

from smoothjax._sampling.tuning import tuning_for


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
