"""The model runs on few rows beyond the samples that are used."""

import dataclasses

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import smoothjax as sj
from smoothjax._sampling.schedule import plan_round
from tests.helpers import KEY, Counted, threshold

NOISE, MODEL = sj.Gaussian(0.5), Counted()
STOPS = [None, sj.StopWithin(0.05), sj.StopAtRadii([0.25, 0.5, 0.75, 1.0])]
_plan = jax.jit(lambda sure, left: plan_round(sure, left, sure % 3 == 0, 128))


def assert_few_wasted(used, batch_size, devices=1):
    used = int(np.sum(np.asarray(used, np.int64) + 100))
    assert used <= MODEL.take_rows() <= 1.05 * used + 2 * batch_size * devices


@hypothesis.given(
    st.lists(st.tuples(st.integers(0, 80), st.integers(0, 2**31)), min_size=5, max_size=5)
)
def test_a_round_fills_its_calls_and_runs_ahead_only_in_a_lone_call(slots):
    sure, further = np.uint32(slots).T
    left = np.where(sure > 0, sure + further, 0)
    share = np.asarray(_plan(sure, left), np.int64)
    assert (share <= left).all()
    if sure.sum() >= 128:
        assert (share <= sure).all() and share.sum() == sure.sum() // 128 * 128
    else:
        assert share.sum() == min(128, left.sum(dtype=np.int64))


def test_the_largest_counts_do_not_overflow():
    most = np.full(5, 2**31 - 1, np.uint32)
    share = np.asarray(_plan(most, 2 * most), np.int64)
    assert 2**29 < share.sum() <= 2**30 and share.sum() % 128 == 0


@pytest.mark.slow
@pytest.mark.parametrize("stop", STOPS)
def test_one_input_and_a_few(stop):
    """Inputs of NaN are never sampled, so that one compilation serves for any number."""
    for values in ([0.5], [3], [0.5, 1, 3], np.linspace(-2, 2, 10), np.linspace(0, 2, 40)):
        x = np.r_[values, np.full(40 - len(values), np.nan)].astype(np.float32)[:, None]
        cert = sj.certify(KEY, MODEL, x, NOISE, num_samples=30_000, stop=stop, batch_size=16384)
        assert_few_wasted(cert.num_samples[: len(values)], 16384)


@pytest.mark.slow
@pytest.mark.parametrize(
    "stop, batch_size, share_noise",
    [
        (STOPS[0], 16384, False),
        (STOPS[1], 1024, True),
        (STOPS[2], 16384, False),
        (STOPS[2], 64, False),
    ],
)
def test_a_data_set(stop, batch_size, share_noise):
    x = np.random.default_rng(0).normal(0, 1, (400, 1)).astype(np.float32)
    options = {"stop": stop, "batch_size": batch_size, "share_noise": share_noise}
    run = sj.certify_dataset(
        KEY, MODEL, x, np.int32(x[:, 0] > 0), NOISE, num_samples=1001, progress=False, **options
    )
    del MODEL.calls[: 1 + max(128 // batch_size, 1)]  # These describe the model for the log.
    assert_few_wasted(run.num_samples, batch_size)


def test_shared_noise_is_drawn_about_once_for_all_inputs():
    draws = []

    @dataclasses.dataclass(frozen=True)
    class Watched(sj.Gaussian):
        def draw(self, bits):
            jax.debug.callback(lambda: draws.append(None))
            return super().draw(bits)

    def model(x):  # An affine start would draw once more in each slice, which the clock decides.
        return threshold(jax.nn.tanh(x))

    x, options = np.zeros((50, 1), np.float32), {"batch_size": 512, "share_noise": True}
    sj.certify(KEY, model, x, Watched(0.5), num_samples=16 * 512, **options)
    jax.effects_barrier()
    assert 17 <= len(draws) < 17 * 3


def test_on_a_mesh_under_jit(mesh):
    def used(x):
        return sj.certify(
            KEY, MODEL, x, NOISE, stop=STOPS[2], batch_size=512, mesh=mesh
        ).num_samples

    assert_few_wasted(jax.jit(used)(np.float32([[0.51], [3]])), 512, mesh.size)
