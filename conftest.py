"""Settings for the tests and for the examples in docstrings."""

import os

os.environ.setdefault("MPLBACKEND", "Agg")

import hypothesis
import jax
import jax.numpy as jnp
import pytest

import smoothjax as sj

jax.config.update("jax_num_cpu_devices", 8)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(sj=sj, jax=jax, jnp=jnp)
