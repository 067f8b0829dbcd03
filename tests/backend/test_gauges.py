"""Deep networks are folded, and vote as they do unfolded whatever their values are."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

import smoothjax as sj
from smoothjax._backend import tuning
from smoothjax._backend.compilation import choose_compilation
from smoothjax._program.tracing import trace_model
from smoothjax._sampling import preparing
from tests.helpers import KEY

ON_CPU = jax.default_backend() == "cpu"
RECORD = "CPU" if ON_CPU else "ACCELERATOR"
TUNING = getattr(tuning, RECORD)
pytestmark = pytest.mark.skipif(not TUNING.folds, reason="this release folds nothing on a CPU")

NOISE = sj.Gaussian(0.5)
CHANNELS = 32  # oneDNN takes only convolutions with enough work.
SHAPE = (32, 32, CHANNELS)


def chain(kernels, x):
    for kernel in kernels:
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)
        x = jax.nn.relu(x * np.float32(0.5) + np.zeros(CHANNELS, np.float32))
    return x.max((1, 2))


def compilation_of(model, rows):
    program = trace_model(model, rows, len(rows))
    largest = np.float32(2**15)
    return program, choose_compilation([program], TUNING, alone=True, largest_input=largest)


@pytest.mark.slow
def test_each_row_is_finite_exactly_where_it_is_unfolded():
    # With the scale of 0.5, each layer multiplies by 2^5. A gauge follows layers 9 and 18.
    kernel = np.zeros((3, 3, CHANNELS, CHANNELS), np.float32)
    kernel[1, 1] = 64 * np.eye(CHANNELS)
    model = jax.tree_util.Partial(chain, [kernel] * 26)
    sizes = np.float32([2.0**-100, 2.0**-70, 2.0**-20, 2.0**10])
    rows = np.ones((4, *SHAPE), np.float32) * sizes[:, None, None, None]
    program, compilation = compilation_of(model, rows)
    assert compilation.folds and compilation.has_gauges

    def outputs(compilation):
        run = jax.jit(compilation.run, compiler_options=dict(compilation.options))
        return np.asarray(run(program, rows))

    # The first two rows pass both gauges, the third fails one, and the last overflows.
    found = outputs(compilation)
    np.testing.assert_array_equal(found[:3, 0], sizes[:3].astype(float) * 2.0**130)
    assert np.isnan(found[3]).all()
    if ON_CPU:  # Without gauges, oneDNN's ReLUs make numbers of that row.
        assert not np.isnan(outputs(dataclasses.replace(compilation, has_gauges=False))[3]).all()


@pytest.mark.parametrize(
    "gain, layers, folds, has_gauges",
    [
        (2, 12, True, False),  # The bound is 2^15 * 200^12, or about 2^107.
        (2, 20, True, True),
        (20, 20, False, False),  # From one gauge to the next it grows by 2000^9, or 2^99.
    ],
)
def test_gauges_are_used_only_where_they_are_needed_and_suffice(gain, layers, folds, has_gauges):
    kernel = np.full((1, 1, CHANNELS, CHANNELS), gain * 200 / CHANNELS, np.float32)
    model = jax.tree_util.Partial(chain, [kernel] * layers)
    _, compilation = compilation_of(model, np.zeros((2, 1, 1, CHANNELS), np.float32))
    assert (compilation.folds, compilation.has_gauges) == (folds, has_gauges)


@pytest.mark.slow
def test_a_log_that_was_begun_unfolded_resumes(monkeypatch, tmp_path):
    model = sj.models.ResNet(32, 3, rngs=nnx.Rngs(0))
    x = np.asarray(jax.random.uniform(KEY, (3, 4, 4, 3)))
    assert compilation_of(lambda x: nnx.view(model, use_running_average=True)(x), x)[1].has_gauges

    def run(path, **options):
        labels = np.zeros(3, int)
        options |= {"num_samples": 64, "batch_size": 16, "progress": False}
        return sj.certify_dataset(KEY, model, x, labels, NOISE, path=tmp_path / path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(tuning, RECORD, dataclasses.replace(TUNING, folds=False))
        unfolded = run("log.tsv")
    lines = (tmp_path / "log.tsv").read_text().splitlines(keepends=True)
    (tmp_path / "log.tsv").write_text("".join(lines[:-2]))
    resumed = run("log.tsv")
    assert (resumed.count == unfolded.count).all() and (resumed.radius == unfolded.radius).all()


@pytest.mark.slow
def test_preparing_the_weights_once_changes_no_bit(monkeypatch):
    model = sj.models.ResNet(8, 3, rngs=nnx.Rngs(1))
    random = np.random.default_rng(0)
    for _, norm in nnx.iter_modules(model):
        if isinstance(norm, nnx.BatchNorm):
            for array in (norm.mean, norm.var, norm.scale, norm.bias):
                array[...] += random.uniform(-0.5, 0.5, array.shape).astype(np.float32)

    def medians():
        x = np.zeros((1, 4, 4, 3), np.float32)
        interval = sj.certify_quantile(KEY, model, x, NOISE, radius=0, num_samples=40)
        return np.asarray(interval.lower)

    usual = medians()
    monkeypatch.setattr(preparing, "_FEWEST_WEIGHTS", 0)
    assert medians().tobytes() == usual.tobytes()
    model.stem.norm.var[...] *= -1
    with pytest.warns(UserWarning, match="NaN"):
        assert np.isneginf(medians()).all()  # No lower bound at all.
