"""Long work can be watched and stopped, and the clock decides no result."""

import os
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import smoothjax as sj
from smoothjax._sampling import driver
from tests.helpers import KEY, assert_same, column, threshold

NOISE = sj.Gaussian(0.5)


@pytest.fixture(autouse=True)
def _hear_ctrl_c():
    """A job that a shell starts in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def watched(see):
    def model(x):
        jax.debug.callback(see, x)
        return threshold(x)

    return model


def test_ctrl_c_ends_a_call_that_would_take_days(monkeypatch):
    wait, slices = driver.Driver.wait, []

    def interrupted(self):
        slices.append(None)
        if len(slices) == 5:
            threading.Thread(target=os.kill, args=(os.getpid(), signal.SIGINT)).start()
        assert len(slices) < 20
        return wait(self)

    monkeypatch.setattr(driver.Driver, "wait", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sj.sample_counts(KEY, threshold, jnp.ones((1000, 1)), NOISE, num_samples=2**31 - 1)
    assert sj.sample_counts(KEY, threshold, column(9), NOISE, num_samples=8).tolist() == [[0, 8]]


def test_a_slow_model_is_not_called_again_after_ctrl_c(monkeypatch):
    calls = []

    def slow(_):
        calls.append(None)
        time.sleep(0.02)
        if len(calls) == 4:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(driver, "SLICE_SECONDS", 0.01)
    with pytest.raises(KeyboardInterrupt):
        sj.sample_counts(KEY, watched(slow), column(1), NOISE, num_samples=400, batch_size=4)
    time.sleep(0.1)
    assert len(calls) == 4


@pytest.mark.parametrize("share_noise", [False, True])
def test_the_batches_are_the_same_however_long_the_slices(monkeypatch, share_noise):
    batches, x = [], np.linspace(-1, 1, 90, dtype=np.float32)[:, None]
    model = watched(lambda rows: batches.append(np.array(rows)))

    def run(seconds):
        monkeypatch.setattr(driver, "SLICE_SECONDS", seconds)
        batches.clear()
        sj.certify_dataset(
            KEY,
            model,
            x,
            np.int32(x[:, 0] > 0),
            NOISE,
            num_samples=200,
            stop=sj.StopAtRadii(0.2),
            batch_size=128,
            chunk_size=4,
            share_noise=share_noise,
            progress=False,
        )
        jax.effects_barrier()
        return np.concatenate(batches)

    assert_same(run(0), run(100))


def test_progress_is_shown_on_request(capsys):
    sj.certify(KEY, threshold, column(1, 2), NOISE, num_samples=900)
    assert capsys.readouterr().err == ""
    sj.certify(KEY, threshold, column(1, 2), NOISE, num_samples=900, progress=True)
    assert "2.00k/2.00k" in capsys.readouterr().err


def test_running_out_of_memory_names_the_option():
    def greedy(x):  # A petabyte, which no system grants.
        wide = jnp.sort(x * jax.lax.iota(jnp.float32, 2**23)[None], axis=1)
        return threshold(jnp.sort(wide[:, :, None] * wide[:, None, :], axis=1)[:, 0])

    with pytest.raises(jax.errors.JaxRuntimeError, match=r"^[^\n]*4 rows.*`batch_size`.*$"):
        sj.sample_counts(KEY, greedy, column(1), NOISE, num_samples=4)


@pytest.mark.parametrize("has_callback", [False, True])
def test_a_call_starts_at_the_pace_of_the_last_unless_that_may_change(monkeypatch, has_callback):
    model = watched(lambda _: None) if has_callback else threshold
    wait, slices = driver.Driver.wait, []
    monkeypatch.setattr(driver.Driver, "wait", lambda self: slices.append(None) or wait(self))
    monkeypatch.setattr(driver, "SLICE_SECONDS", 1e6)  # So that only the growth limits a slice.
    driver._shared_pace.cache_clear()

    def count_slices():
        slices.clear()
        sj.sample_counts(KEY, model, column(1), NOISE, num_samples=80, batch_size=4)
        return len(slices)

    # The 20 model calls first run as 1, 16 and 3.
    assert [count_slices(), count_slices()] == [3, 3 if has_callback else 1]
