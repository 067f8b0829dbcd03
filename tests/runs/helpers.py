"""Two small runs, and ways to compare logs."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import smoothjax as sj
from tests.helpers import FILES, KEY, threshold

X = (np.arange(60, dtype=np.float32)[:, None] * 4 + 10) / 255
Y = (X[:, 0] > 0.5).astype(int)
BIAS = np.float32([0.5])
POINTS = np.random.default_rng(0).normal(0, 0.3, (14, 4)).astype(np.float32)
STOP = sj.StopAtRadii([0.05, 0.1])
SECRET = 0x9E3779B97F4A7C15
SECRET_KEY = jax.random.wrap_key_data(np.array(divmod(SECRET, 2**32), np.uint32))


def run_line(path=None, key=KEY, bias=BIAS, x=X, y=Y, noise=None, **options):
    """Sixty inputs on a line, and a model with two classes."""
    options = {"num_samples": 500, "chunk_size": 8, "progress": False} | options
    model = options.pop("model", lambda x: threshold(x - bias))
    return sj.certify_dataset(key, model, x, y, noise or sj.Gaussian(0.25), path=path, **options)


def close_classes(x):
    """Four close classes, and some rows that vote for none."""
    return jnp.where(x[:, :1] < -0.7, jnp.nan, x)


def run(path=None, key=KEY, model=close_classes, x=POINTS, y=POINTS.argmax(1), **options):  # noqa: B008
    options = {"num_samples": 400, "chunk_size": 2, "batch_size": 50, "progress": False} | options
    noise = options.pop("noise", sj.Gaussian(0.25))
    return sj.certify_dataset(key, model, x, y, noise, path=path, **options)


def rows(path):
    return pd.read_csv(path, sep="\t").drop(columns="time").to_numpy().tolist()


def assert_equal(first, second):
    for name, value in vars(first).items():
        if isinstance(value, np.ndarray) and name != "time":
            assert value.tolist() == getattr(second, name).tolist(), name
    first, second = (
        {k: v for k, v in r.settings.items() if "format" not in k} for r in (first, second)
    )
    assert first == second


def copy_stored(name, to="run.tsv"):
    for file in FILES.glob(f"{name}*"):
        shutil.copy(file, to + file.name.removeprefix(name))


def change_settings(log, **changes):
    path = Path(f"{log}.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def make_old(log, version):
    """Takes from a log what that version lacks."""
    log, path = Path(log), Path(f"{log}.json")
    settings = json.loads(path.read_text())
    settings = settings | {"format_version": version}
    settings["versions"]["smoothjax"] = f"0.{version}.0"
    del settings["behaviour"]
    path.write_text(json.dumps(settings))
    rows = (line.split("\t") for line in log.read_text().splitlines())
    kept = (row[:10] if version == 1 else row[:14] + row[-1:] for row in rows)
    log.write_text("".join("\t".join(row) + "\n" for row in kept))


def brightest(x):
    """Votes for the largest value that it sees."""
    return jax.nn.one_hot(x.max((1, 2)), 3)


def alarm(tokens):
    """Class 1 if it sees a 2."""
    return jax.nn.one_hot((tokens == 2).any(1).astype(int), 2)
