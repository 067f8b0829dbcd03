"""Models with known answers, and oracles that share no code with the library."""

import contextlib
import functools
import logging
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

KEY = jax.random.key(0)
ROOT = Path(__file__).parents[1]
FILES = ROOT / "tests" / "files"


def as_shipped(function):
    """Compiles without the shortcuts of `conftest.py`, for tests in which rounding matters."""
    options = {"xla_backend_optimization_level": 3}
    if jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = True
    return jax.jit(function, compiler_options=options)


def threshold(x):
    """Class 1 where the first feature is positive. The true radius is that feature's size."""
    first = x.reshape(len(x), -1)[:, 0]
    return jnp.stack([-first, first], axis=-1)


def column(*values):
    return jnp.array(values, jnp.float32)[:, None]


def exact_score(count, total, alpha):
    """Phi^-1 of the Clopper-Pearson bound, by SciPy, for moderate counts."""
    return stats.norm.isf(stats.beta.isf(alpha, np.asarray(total) - count + 1, count))


def assert_rate_at_most(failures, alpha):
    """Fails if so many failures would have a probability under 1e-3 at the rate alpha."""
    failures = np.asarray(failures)
    assert failures.sum() <= stats.binom.isf(1e-3, failures.size, alpha), failures.mean()


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


class Counted:
    """A model that counts the rows it is run on, on all devices."""

    def __init__(self, model=threshold):
        self.model, self.calls = model, []

    def __call__(self, x):
        jax.debug.callback(functools.partial(self._count, len(x)))
        return self.model(x)

    def _count(self, rows):
        self.calls.append(rows)

    def take_rows(self):
        jax.effects_barrier()
        rows, self.calls = sum(self.calls), []
        return rows


@contextlib.contextmanager
def compilations():
    """Collects a line for each XLA compilation."""
    lines, logger = [], logging.getLogger("jax")

    class Collector(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith("Compiling"):
                lines.append(record.getMessage())

    logger.addHandler(handler := Collector())
    try:
        with jax.log_compiles():
            yield lines
    finally:
        logger.removeHandler(handler)


def python(*arguments, **options):
    """Starts another interpreter, which can import these helpers."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=environment, **pipes, **options
    )


def finish(process):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output
