"""Runs the main comparison."""

import os
import tempfile

# Both must be set before JAX and PyTorch start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # They share the GPU.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{tempfile.gettempdir()}/smoothjax-speed/jax")

from benchmarks.speed.table import main

main()
