"""Top-k, ablation and patches in runs, in logs and on the command line."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from flax import nnx

import smoothjax as sj
from smoothjax._cli import main
from smoothjax._cli.sources import Source, load_data
from smoothjax._runs import tasks
from smoothjax._runs.tasks.class_task import ClassTask, where_certified
from smoothjax._runs.tasks.task import Task
from tests.helpers import FILES, KEY
from tests.runs.helpers import POINTS as X
from tests.runs.helpers import alarm, assert_equal, brightest, run
from tests.runs.helpers import close_classes as model

IMAGES = np.random.default_rng(1).choice(3, (14, 2, 8), p=[0.8, 0.15, 0.05])
PATCHES = {"model": brightest, "x": IMAGES, "y": np.arange(14) % 2, "noise": sj.Bands(1)}


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.mark.filterwarnings("error")
def test_a_top_k_run_equals_the_function_and_reuses_plain_votes():
    top = run("top.tsv", top_k=2)
    cert = sj.certify_top_k(KEY, model, X, X.argmax(1), top.noise, k=2, num_samples=400)
    assert (top.prediction == cert.prediction).all()
    np.testing.assert_allclose(top.radius, cert.radius, rtol=2e-5, atol=1e-6)
    assert top.correct.sum() > run("plain.tsv").correct.sum()
    assert_equal(top, sj.read_run("top.tsv"))
    assert_equal(top, run(reuse="plain.tsv", top_k=2))
    assert_equal(run(top_k=2, alpha=0.01), top.reanalyze(alpha=0.01))
    with pytest.raises(ValueError, match=r"top_k \(was None, now 2\)"):
        run("plain.tsv", top_k=2)
    with pytest.raises(ValueError, match="cannot stop early"):
        run(top_k=2, stop=sj.StopWithin(0.1))
    with pytest.warns(UserWarning, match="top-1 and top-2"):
        assert "top (top-2)" in sj.report([top, sj.read_run("plain.tsv")], radii=[0])
    with pytest.raises(ValueError, match="no envelope"):
        sj.upper_envelope([top, sj.read_run("plain.tsv")], [0])
    with pytest.raises(ValueError, match="without `top_k`"):
        sj.report(top, show="top_probability")
    with pytest.warns(UserWarning, match="certify at most"):
        top.certified_accuracy(50)


@pytest.mark.filterwarnings("error")
def test_a_patch_run_equals_the_function_and_merges():
    whole, cert = run("all.tsv", **PATCHES), sj.certify_patch(brightest, IMAGES, band=1)
    assert (whole.prediction == cert.prediction).all() and (whole.radius == cert.patch_size).all()
    assert (whole.prediction >= 0).all() and whole.radius.min() == 0 and whole.radius.max() > 1
    for k in range(2):
        run(f"{k}.tsv", shard=(k, 2), num_samples=k + 1, **PATCHES)
    assert_equal(whole, sj.merge_runs(["0.tsv", "1.tsv"]))
    assert sj.plot.certified_accuracy(whole).get_xlabel() == "patch size"
    with pytest.raises(ValueError, match="is exact"):
        whole.reanalyze(alpha=0.01)


@pytest.mark.parametrize(("name", "task"), [("top-k", "top-2"), ("patch", "patch")])
def test_a_stored_log_opens_is_checked_and_names_its_task_without_settings(name, task):
    for ending in ("tsv", "tsv.json"):
        shutil.copy(FILES / f"run-v2-{name}.{ending}", f"run.{ending}")
    stored = sj.read_run("run.tsv")
    header, *rows = (line.split("\t") for line in Path("run.tsv").read_text().splitlines())
    row = rows[np.flatnonzero(stored.radius > 0)[0]]
    row[3] = f"{float(row[3]) * 1.01}"
    Path("run.tsv").write_text("".join("\t".join(row) + "\n" for row in [header, *rows]))
    with pytest.warns(UserWarning, match="1 radii above what their counts prove"):
        np.testing.assert_allclose(sj.read_run("run.tsv").radius, stored.radius, rtol=2e-5)
    Path("run.tsv.json").unlink()
    assert sj.read_run("run.tsv").task == stored.task == task


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "inputs", "norm"),
    [
        ("--keep 0.1 --fill 1", IMAGES[:, 0], "l0"),
        ("--sigma 0.5 --top-k 1", IMAGES[:, 0] / 1, "l2 top-1"),
    ],
)
def test_the_command_line(flags, inputs, norm):
    Path("alarm.py").write_text(f"from {alarm.__module__} import alarm\nmake = lambda: alarm")
    np.savez("test.npz", inputs=inputs, labels=np.zeros(14, int))
    main(f"certify --model alarm:make --data test.npz --num-samples 99 --out a.tsv {flags}".split())
    assert f"\t{norm}\t" in Path("a.tsv").read_text() and sj.read_run("a.tsv").correct.all()


def test_bytes_reach_the_model_as_in_fit_where_the_noise_takes_integers():
    np.savez("test.npz", inputs=np.uint8([[7, 200]]), labels=[0])
    noises = sj.Ablation(0.1), sj.Gaussian(1.0)
    raw, scaled = (load_data(Source("test.npz", {}), "test", noise)[0][:] for noise in noises)
    assert raw.tolist() == [[7, 200]]
    np.testing.assert_allclose(scaled, raw / 255)


def test_a_channel_axis_is_refused_where_the_command_moves_the_channels(capsys):
    network = sj.models.MLP((8, 8, 3), 2, hidden=(), rngs=nnx.Rngs(0))
    sj.models.save("net", network, sj.Ablation(0.1))
    np.savez("test.npz", inputs=np.zeros((2, 3, 8, 8), np.float32), labels=np.arange(2))
    command = "certify --model net --data test.npz --out a.tsv --channel-axis 0"
    with pytest.raises(SystemExit):
        main(command.split())
    assert "could mean either" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": sj.Ablation(0.1), "bound": "runner_up"}, "not proved"),
        ({"noise": sj.Ablation(0.1), "x": np.full((14, 4), 2**32 + 8)}, "does not fit 32 bits"),
        ({"noise": sj.Bands(1, axis=2), "x": np.ones((14, 8, 8, 3))}, "looks like its channels"),
    ],
)
def test_what_has_no_proof_is_refused_before_a_log_is_begun(options, message):
    with pytest.raises(ValueError, match=message):
        run("run.tsv", **options)
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_checkpoint_that_was_trained_on_bands_certifies_patches(capsys):
    training = "train --data digits --band 2 --fill -1 --epochs 5 --out net --quiet"
    certifying = "certify --model net --data digits --quiet --out"
    main(training.split())
    main([*certifying.split(), "run.tsv"])
    found = sj.read_run("run.tsv")
    assert found.noise == sj.Bands(2, fill=-1) and found.certified_accuracy(1) > 0.2
    with pytest.raises(SystemExit):
        main([*certifying.split(), "other.tsv", "--sigma", "0.5"])
    assert "name --noise" in capsys.readouterr().err


def test_a_new_kind_is_one_class_and_one_entry(monkeypatch):
    class Halved(ClassTask):
        pattern, unit = "halved", Task.unit

        @staticmethod
        def claims(noise, options):
            return isinstance(noise, sj.Laplace)

        def prove(self, evidence, slack):
            prediction, radius = super().prove(evidence, slack)
            return where_certified(prediction, radius / 2)

    plain = run(noise=sj.Laplace(0.25))
    monkeypatch.setattr(tasks, "TASKS", (Halved, *tasks.TASKS))
    found = run("run.tsv", noise=sj.Laplace(0.25))
    np.testing.assert_allclose(found.radius, plain.radius / 2, rtol=1e-4)
    assert_equal(found, sj.read_run("run.tsv"))
    assert_equal(found, run("run.tsv", noise=sj.Laplace(0.25)))
    assert "l1 radius (halved)" in repr(found) and found.radius.any()
