"""Settings for the tests and for the examples in docstrings."""

import gc
import os
import warnings
from pathlib import Path

os.environ.setdefault("MPLBACKEND", "Agg")

import hypothesis
import jax
import jax.numpy as jnp
import pytest

import smoothjax as sj
from smoothjax._passes.cpu.releases import tell_of_slower_path
from smoothjax._sampling.driver import _shared_pace

gc.set_threshold(100_000, 50, 50)  # Tracing makes many objects, and JAX's caches keep them.
jax.config.update("jax_num_cpu_devices", 8)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")
collect_ignore = ["smoothjax/_torch"]  # Looking for examples there would import PyTorch.


def pytest_addoption(parser):
    parser.addoption("--as-shipped", action="store_true", help="compile as for users, more slowly")


def pytest_configure(config):
    with warnings.catch_warnings(action="ignore"):
        tell_of_slower_path()  # It is said once, and must not fall to whichever test comes first.
    if jax.__version_info__ < (0, 11) and not config.getoption("as_shipped"):
        # Compiling in parts costs a fifth more work, and the other cores are busy with tests.
        flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ.setdefault("XLA_FLAGS", flags)
    if hasattr(config, "cache") and not jax.config.jax_compilation_cache_dir:
        # Many tests compile the same code under other names, or in another worker.
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def _compile_quickly(request):
    """Most tests spend far longer compiling than running."""
    optimise = request.config.getoption("as_shipped") or "optimised" in request.keywords
    jax.config.update("jax_disable_most_optimizations", not optimise)


@pytest.fixture(autouse=True, scope="module")
def _drop_compiled_code():
    """Each compiled kernel maps three regions of memory, and Linux allows a process 65,530."""
    regions = Path("/proc/self/maps")
    if regions.exists() and regions.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def _forget_paces():
    """Otherwise where a call pauses would depend on the tests that ran before."""
    _shared_pace.cache_clear()


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(sj=sj, jax=jax, jnp=jnp)
