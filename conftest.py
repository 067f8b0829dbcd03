"""Settings for the tests and for the examples in docstrings."""

import os

os.environ.setdefault("MPLBACKEND", "Agg")

import hypothesis
import jax
import jax.numpy as jnp
import pytest

import smoothjax as sj

# Compiling takes most of the tests' time. `XLA_FLAGS= pytest` compiles as it does for users.
QUICK = ["--xla_backend_optimization_level=0"]
if jax.__version_info__ < (0, 11):
    QUICK.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK))

jax.config.update("jax_num_cpu_devices", 8)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(sj=sj, jax=jax, jnp=jnp)
