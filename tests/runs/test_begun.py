"""A kill loses only the last few seconds of the inputs that are at work."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import smoothjax as sj
from smoothjax._runs.begun import Begun
from tests.helpers import Counted
from tests.runs.helpers import POINTS, assert_equal, close_classes, copy_stored, run

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SHARED = {"share_noise": True, "chunk_size": None, "num_samples": 2000}
ALL_SAMPLES = len(POINTS) * 2100


class Killed(BaseException):
    """Like a kill, it gives the run no chance to save anything more."""


def interrupt(monkeypatch, after, error=Killed, **options):
    """Starts a run with one call in each slice, and ends it after so many samples."""
    follow = Begun.follow
    samples = []

    def following(begun, update):
        follow(begun, update)
        samples.append(update.samples)
        if sum(samples) >= after:
            raise error

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr("smoothjax._sampling.driver.SLICE_SECONDS", 0)
        patch.setattr("smoothjax._runs.begun.SAVE_SECONDS", 0 if error is Killed else 1000)
        patch.setattr(Begun, "follow", following)
        run("run.tsv", **options)


@pytest.mark.parametrize("error", [Killed, KeyboardInterrupt])
def test_inputs_that_share_their_noise_go_on_from_where_they_were(monkeypatch, error):
    model = Counted(close_classes)
    interrupt(monkeypatch, 0.8 * ALL_SAMPLES, error, model=model, **SHARED)
    assert Path("run.tsv").read_text().count("\n") == 1  # No input is finished yet.
    model.take_rows()
    resumed = run("run.tsv", model=model, **SHARED)
    checking_the_model = 4 * 50 + 2 * 1700  # To describe it, and to run two inputs again.
    assert model.take_rows() <= 0.2 * ALL_SAMPLES + checking_the_model + 50
    assert_equal(resumed, run(model=model, **SHARED))
    assert not Path("run.tsv.begun").exists()


def test_early_stopping_keeps_its_best_look(monkeypatch):
    options = {"stop": sj.StopWithin(0.02), "num_samples": 2000}
    for _ in range(6):
        interrupt(monkeypatch, 450, **options)
    assert_equal(run("run.tsv", **options), run(**options))


def test_the_stored_file_of_version_1_resumes():
    copy_stored("begun-v1.tsv")
    resumed = run("run.tsv", **SHARED)
    # The file's times were set to 1,000 seconds, which shows that its votes were used.
    assert resumed.time.min() >= 1000
    assert resumed.count.tolist() == run(**SHARED).count.tolist()


@pytest.mark.parametrize("change", ["another key", "a deleted log"])
def test_votes_are_used_only_by_the_run_that_began_them(change):
    copy_stored("begun-v1.tsv")
    options = dict(SHARED)
    if change == "another key":
        options["key"] = np.uint32([0, 1])
    else:
        Path("run.tsv").unlink()
    assert run("run.tsv", **options).time.max() < 1000


def test_votes_that_were_changed_are_not_used():
    copy_stored("begun-v1.tsv")
    content = json.loads(Path("run.tsv.begun").read_text())
    content["inputs"][0]["start.findings.totals"][0] += 1
    Path("run.tsv.begun").write_text(json.dumps(content))
    with pytest.warns(UserWarning, match="damaged"):
        resumed = run("run.tsv", **SHARED)
    assert resumed.count.tolist() == run(**SHARED).count.tolist()


def test_votes_are_not_used_once_the_model_behind_a_callback_has_changed(monkeypatch):
    """The change moves too few of the noisy inputs that describe the model to show there."""
    boundary = np.zeros(1, np.float32)

    def outside(x):
        is_above = np.asarray(x) > boundary
        return np.hstack([~is_above, is_above]).astype(np.float32)

    def model(x):
        logits = jax.ShapeDtypeStruct((len(x), 2), np.float32)
        return jax.pure_callback(outside, logits, x, vmap_method="sequential")

    options = {"model": model, "x": np.float32([[1.5]]), "y": [1], "noise": sj.Gaussian(0.5)}
    options |= {"num_samples": 4096, "batch_size": 200}
    interrupt(monkeypatch, 3800, **options)
    boundary[0] = 0.5
    with pytest.warns(UserWarning, match="start again"):
        assert run("run.tsv", **options).radius < 1


def test_votes_of_a_model_that_was_refused_are_not_kept(monkeypatch):
    mixes = []

    def outside(x):
        # The trial's batches hold four distinct rows, so only the audit can find this.
        is_mixed = mixes and len(np.unique(x, axis=0)) > 8
        return -np.asarray(x) if is_mixed else np.asarray(x)

    def model(x):
        return jax.pure_callback(outside, x, x, vmap_method="sequential")

    def begin_to_mix(begun, update):
        follow(begun, update)
        assert Path("run.tsv.begun").exists()
        mixes.append(True)

    follow = Begun.follow
    monkeypatch.setattr("smoothjax._runs.begun.SAVE_SECONDS", 0)
    monkeypatch.setattr(Begun, "follow", begin_to_mix)
    with pytest.raises(ValueError, match="other rows"):
        run("run.tsv", model=model)
    assert mixes and not Path("run.tsv.begun").exists()
