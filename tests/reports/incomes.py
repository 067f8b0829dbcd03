"""A small table with a sigma for each column, and a model that reads only the first."""

import jax.numpy as jnp
import numpy as np
import pandas as pd

import smoothjax as sj
from tests.helpers import KEY

INCOME = r"income in $\x$"  # Matplotlib could not draw this as mathematics.
TABLE = pd.DataFrame(
    {
        INCOME: [60_000.0, 57_000, 52_000, 50_000, 48_500, 41_000, 20_000, 56_000],
        "share": np.linspace(0.1, 0.8, 8),
        "married": [0.0, 1] * 4,
    }
)
LABELS = np.array([1, 1, 1, 1, 0, 0, 0, 0])  # Input 3 is on the boundary, and 7 on the wrong side.
NOISE = sj.Gaussian([5000, 0.05, 0])


def by_income(x):
    return jnp.stack([50_000 - x[:, 0], x[:, 0] - 50_000], -1)


def make():
    return by_income


def certify_incomes(table=TABLE, noise=NOISE, model=by_income, key=KEY, **options):
    options = {"num_samples": 1000, "progress": False} | options
    return sj.certify_dataset(key, model, table, LABELS, noise, **options)
