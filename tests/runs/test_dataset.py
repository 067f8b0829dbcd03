"""Runs: what is written, what resumes and what is refused."""

import errno
import os
import time
import warnings

import jax
import numpy as np
import pandas as pd
import pytest

import smoothjax as sj
from smoothjax._runs.log import Log
from tests.helpers import KEY, Counted, assert_same, compilations, python, threshold
from tests.runs.helpers import BIAS, X, Y, rows
from tests.runs.helpers import run_line as run


@pytest.fixture
def log(tmp_path):
    run(path := tmp_path / "run.tsv")
    return path


def test_the_log_holds_what_certify_gives_rounded_down(log):
    cert = sj.certify(KEY, lambda x: threshold(x - BIAS), X, sj.Gaussian(0.25), num_samples=500)
    table = pd.read_csv(log, sep="\t")
    assert list(table)[:6] == ["idx", "label", "predict", "radius", "correct", "time"]
    assert_same(table["predict"].to_numpy(), cert.prediction)
    assert_same(table["count"].to_numpy(), cert.count)
    shortfall = np.asarray(cert.radius, float) - table["radius"]
    assert shortfall.min() > -1e-7 and 5e-7 < shortfall.max() < 1.1e-6  # Last bits may differ.
    assert_same(sj.read_run(log).radius, run().radius)


@pytest.mark.slow
@pytest.mark.parametrize(
    "noise, options",
    [
        (sj.Gaussian([0.25]), {"bound": "runner_up", "share_noise": True}),
        (sj.Laplace(0.25), {"stop": sj.StopAtRadii([0.1])}),
        (sj.Uniform(0.5), {"stop": sj.StopWithin(0.1)}),
        (sj.QuantizedGaussian(0.25), {"alpha": 0.01, "num_selection_samples": 7, "batch_size": 12}),
    ],
)
def test_every_family_and_option_is_passed_on(tmp_path, noise, options):
    run(path := tmp_path / "run", x=X[:8], y=Y[:8], noise=noise, **options)
    cert = sj.certify(KEY, lambda x: threshold(x - BIAS), X[:8], noise, num_samples=500, **options)
    result = sj.read_run(path)
    np.testing.assert_allclose(result.radius, cert.radius, atol=1e-6)
    assert repr(result.noise) == repr(noise) and result.norm == noise.norm


def test_a_subset_of_a_memory_map_gets_the_noise_of_the_whole(tmp_path):
    np.save(tmp_path / "x.npy", X)
    mapped, whole = np.load(tmp_path / "x.npy", mmap_mode="r"), run()
    with compilations() as compiled:
        assert_same(run(x=mapped, every=6).count, whole.count[::6])
    assert not any("_run" in line for line in compiled)
    assert_same(run(indices=[40, 3]).count, whole.count[[40, 3]])


def test_it_resumes_from_any_byte(log):
    data, expected = log.read_bytes(), rows(log)
    for size in (0, 5, data.index(b"\n") + 1, 333, len(data) // 2, len(data) - 1, len(data)):
        log.write_bytes(data[:size])
        run(log)
        assert rows(log) == expected
        assert log.read_bytes().startswith(data[: data.rfind(b"\n", 0, size) + 1])


@pytest.mark.slow
def test_a_row_that_is_finished_before_its_turn_is_stored_and_not_repeated(tmp_path, monkeypatch):
    x, path, model = np.float32([[3], [0.25], [-0.25]]), tmp_path / "run.tsv", Counted()
    options = {"x": x, "y": [1, 1, 0], "model": model, "stop": sj.StopAtRadii(0.6)}
    options |= {"num_samples": 3000, "batch_size": 16}
    append = Log.append

    def interrupted(log, finished):
        append(log, finished)
        if len(log.waiting) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("smoothjax._sampling.driver.SLICE_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Log, "append", interrupted)
        run(path, **options)
    with pytest.raises(ValueError, match="alpha"):
        run(path, alpha=0.01, **options)
    assert rows(path) == [] and model.take_rows()
    resumed = run(path, **options)
    checks = resumed.num_samples[1:].sum() + 128 + 16  # The stored votes, and the behaviour.
    assert model.take_rows() - checks < resumed.num_samples[0] + 100 + 2 * 16
    assert_same(resumed.count, run(**options).count)
    assert resumed.index.tolist() == [0, 1, 2] and not list(tmp_path.glob("*.waiting"))


def test_the_model_is_traced_as_often_for_any_number_of_inputs():
    def traces(every):
        seen = []
        run(model=lambda x: seen.append(x) or threshold(x - BIAS), every=every, batch_size=64)
        return len(seen)

    assert traces(1) == traces(60) == 2  # The second, on one row, is for the fingerprints.


@pytest.mark.slow
def test_it_survives_kill_and_refuses_a_second_writer(tmp_path):
    path, options = tmp_path / "run.tsv", {"chunk_size": 2}
    script = f"""
import time
from smoothjax._runs.log import Log
from tests.runs.helpers import run_line as run
append = Log.append
Log.append = lambda log, rows: (append(log, rows), time.sleep(300 * (len(log.rows) > 4)))
run({str(path)!r}, **{options})"""
    with python("-c", script) as writer:
        try:
            while not path.exists() or path.read_text().count("\n") < 6:
                assert writer.poll() is None, writer.stdout.read()
                time.sleep(0.05)
            with pytest.raises(ValueError, match="another run"):
                run(path, **options)
        finally:
            writer.kill()
    assert_same(run(path, **options).count, run(**options).count)


@pytest.mark.parametrize(
    "change, name",
    [
        ({"noise": sj.Gaussian(0.5)}, "noise"),
        ({"num_samples": 501}, "num_samples"),
        ({"alpha": 0.01}, "alpha"),
        ({"bound": "runner_up"}, "bound"),
        ({"stop": sj.StopWithin(0.1)}, "stop"),
        ({"key": jax.random.key(1)}, r"seed \(was 0, now 1\)"),
        ({"bias": BIAS + 1e-6}, "weights"),
        ({"model": lambda x: threshold(BIAS - x)}, "operations"),
        ({"x": X[::-1]}, "inputs"),
        ({"y": 1 - Y}, "labels"),
        ({"every": 2}, "indices"),
    ],
)
def test_a_changed_call_is_refused_by_name(log, change, name):
    before = {path: path.read_bytes() for path in log.parent.iterdir()}
    with pytest.raises(ValueError, match=name):
        run(log, **change)
    assert {path: path.read_bytes() for path in before} == before


def two_heads(x):
    return threshold(x - BIAS), threshold(x - BIAS + 1e-3)


def on_host(bias):
    def model(x):
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return threshold(jax.pure_callback(lambda x: np.asarray(x) - bias, shape, x))

    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    "first, second, name",
    [
        (lambda x: two_heads(x)[0], lambda x: two_heads(x)[1], "operations"),
        (on_host(BIAS), on_host(BIAS + 0.1), "logits"),
    ],
)
def test_another_model_with_the_same_arrays_is_refused(tmp_path, first, second, name):
    run(tmp_path / "run", model=first, every=20)
    with pytest.raises(ValueError, match=name):
        run(tmp_path / "run", model=second, every=20)


def test_after_an_upgrade_only_the_same_model_resumes(log, monkeypatch):
    monkeypatch.setattr("smoothjax._files.formats.__version__", "99")
    assert len(run(log, model=lambda x: threshold(x - BIAS) * 1.001)) == len(X)
    with pytest.raises(ValueError, match="logits"):
        run(log, model=lambda x: threshold(BIAS - x))


def test_the_norm_of_a_log_is_that_of_its_noise(tmp_path):
    run(path := tmp_path / "run", noise=sj.Laplace(0.25), every=20)
    text = path.read_text()
    pd.read_csv(path, sep="\t").drop(columns="norm").to_csv(path, index=False)
    assert sj.read_run(path).norm == 1
    path.write_text("l2".join(text.rsplit("l1", 1)))
    with pytest.raises(ValueError, match="line 4: `norm`"):
        sj.read_run(path)


@pytest.mark.parametrize("name", ["notes.tsv", "notes.tsv.json"])
def test_another_file_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("my notes")
    with pytest.raises(ValueError, match=name):
        run(tmp_path / "notes.tsv")
    assert (tmp_path / name).read_text() == "my notes"


def test_an_edited_log_is_refused_and_a_deleted_one_starts_again(log):
    header, first, second, *_ = log.read_text().splitlines(True)
    log.write_text(header + second + first)
    with pytest.raises(ValueError, match="edited"):
        run(log)
    log.unlink()
    assert run(log, alpha=0.01).settings == {
        k: v for k, v in sj.read_run(log).settings.items() if "format" not in k
    }


def test_a_full_disk_is_named_and_loses_nothing(log, monkeypatch):
    expected = rows(log)
    log.write_text("".join(log.read_text().splitlines(True)[:10]))

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"run\.tsv: No space left"):
        patch.setattr(os, "fsync", full)
        run(log)
    run(log)
    assert rows(log) == expected


def test_accuracy_near_chance_warns_before_the_end(tmp_path):
    x, y, path = np.tile(X, (5, 1)), np.tile(Y, 5), tmp_path / "run.tsv"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run(x=x, y=y)
        with pytest.raises(UserWarning, match="pixel scale"):
            run(path, x=x * 255, y=y)
    assert 100 <= len(rows(path)) < 300


@pytest.mark.parametrize(
    "options, message",
    [
        ({"indices": [0, 0]}, "distinct"),
        ({"indices": [60]}, "from 0 to 59"),
        ({"indices": Y > 0}, "mask"),
        ({"indices": [1], "every": 2}, "not both"),
        ({"y": Y + 1}, "from 0 to 1"),
        ({"x": np.where(X > 0.9, 1e7, X)}, r"inputs\[55\]"),
        ({"x": np.where(X > 0.9, np.nan, X), "alpha": 2}, "alpha"),
    ],
)
def test_bad_arguments_touch_no_file(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(tmp_path / "run.tsv", **options)
    assert not list(tmp_path.iterdir())


def test_progress_shows_the_time_left(capsys):
    run(progress=True)
    assert "60/60 [" in capsys.readouterr().err
