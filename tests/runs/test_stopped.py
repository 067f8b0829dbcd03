"""A run that stopped early gives only the figures that it measured."""

import re
from pathlib import Path

import numpy as np
import pytest

import smoothjax as sj
from tests.helpers import FILES, KEY, threshold
from tests.reports import helpers as reports
from tests.runs.helpers import (
    SECRET_KEY,
    STOP,
    assert_equal,
    change_settings,
    copy_stored,
    make_old,
    run,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*holds only")
OPTIONS = {"key": SECRET_KEY, "stop": STOP}


@pytest.mark.parametrize("with_settings", [True, False])
def test_what_was_not_measured_is_blank_or_an_error(with_settings):
    full = run("full.tsv", key=SECRET_KEY)
    run("run.tsv", **OPTIONS)
    if not with_settings:
        Path("run.tsv.json").unlink()
    stopped, radii = sj.read_run("run.tsv"), [0, 0.05, 0.1]
    assert stopped.certified_accuracy(0) == full.certified_accuracy(0) > 0
    assert stopped.abstention_rate() == full.abstention_rate()
    for figure in (
        stopped.average_radius,
        stopped.top_probability,
        lambda: stopped.certified_accuracy([0.05, 0.07]),
        lambda: stopped.accuracy_interval(0.07),
        lambda: sj.upper_envelope(stopped, [0.07]),
    ):
        with pytest.raises(ValueError, match=r"radii 0, 0.05, 0.1 were decided.*not measured"):
            figure()
    options = {"radii": [*radii, 0.07], "intervals": True}
    first, row = reports.rows([full, stopped], baseline="full", **options)
    for name, value in row.items():
        assert (value == "") == name.startswith(("ACR", "r=0.07")), name
    assert first["ACR"] and first["r=0.07"]
    _, row = reports.rows([full, stopped], show="top_probability")
    assert [name for name in row if row[name]] == ["run", "inputs", "abstain"]
    assert sj.report(stopped).split()[4:7] == ["r=0", "r=0.05", "r=0.1"]


@pytest.mark.parametrize("name", ["run-v2-stopped.tsv", "run-v3.tsv"])
def test_an_earlier_log_resumes_without_claiming_radius_0_and_reuse_adds_it(name, monkeypatch):
    monkeypatch.setattr("smoothjax._files.formats.__version__", "later")
    copy_stored(name)
    resumed, fresh = run("run.tsv", **OPTIONS), run(**OPTIONS)
    assert resumed.prediction[4] == sj.ABSTAIN != fresh.prediction[4]
    assert_equal(run(reuse="run.tsv", **OPTIONS), fresh)
    again = run("run.tsv", **OPTIONS)
    Path("run.tsv.json").unlink()
    for found in (resumed, again, sj.read_run("run.tsv")):
        assert found.certified_accuracy(0.05) == fresh.certified_accuracy(0.05)
        (row,) = reports.rows(found, radii=[0])
        assert row["abstain"] == row["r=0"] == ""
        with pytest.raises(ValueError, match="`reuse` adds radius 0"):
            found.abstention_rate()


def test_merged_shards_claim_radius_0_only_if_all_decided_it():
    for k in range(2):
        run(f"{k}.tsv", shard=(k, 2), **OPTIONS)
    make_old("1.tsv", 2)
    change_settings("1.tsv", stop={"kind": "StopAtRadii", "radii": [0.05, 0.1]})
    sj.merge_runs(["0.tsv", "1.tsv"], path="all.tsv")
    with pytest.raises(ValueError, match=r"radii 0.05, 0.1 were decided"):
        sj.read_run("all.tsv").certified_accuracy(0)


def test_an_earlier_log_without_its_settings_gives_no_figure():
    copy_stored("run-v2-stopped.tsv")
    Path("run.tsv.json").unlink()
    with pytest.raises(ValueError, match=r"only its \.json file says"):
        sj.read_run("run.tsv").certified_accuracy(0.05)


def test_the_stored_log_of_version_4_states_its_rule():
    stored = sj.read_run(FILES / "run-v4.tsv")
    assert stored.certified_accuracy([0, 0.1]).tolist() == [2 / 6, 1 / 6]
    copy_stored("run-v4.tsv")
    Path("run.tsv").write_text(Path("run.tsv").read_text().replace("at 0 ", "at "))
    with pytest.raises(ValueError, match="line 2: `stop`"):
        sj.read_run("run.tsv")


def test_stopping_within_a_tolerance_measures_every_radius():
    found = run("run.tsv", stop=sj.StopWithin(0.01))
    Path("run.tsv.json").unlink()
    assert sj.read_run("run.tsv").average_radius() == found.average_radius() > 0
    np.testing.assert_allclose(found.average_radius(), run().average_radius(), atol=0.01)


def test_a_wrong_answer_gets_no_more_samples_once_it_is_certified():
    x, labels = np.float32([[0.6], [0.6], [-0.3], [-0.3], [0]]), np.array([1, 0, 0, 1, 0])
    options = {"num_samples": 20_000, "stop": sj.StopWithin(0.01)}
    run = sj.certify_dataset(KEY, threshold, x, labels, sj.Gaussian(0.5), **options)
    whole = sj.certify(KEY, threshold, x, sj.Gaussian(0.5), **options)
    assert run.prediction.tolist() == whole.prediction.tolist() == [1, 1, 0, 0, -1]
    np.testing.assert_array_equal(run.count[::2], whole.count[::2])
    assert run.num_samples[1::2].max() < 500 < whole.num_samples[1::2].min()


def test_a_long_run_says_how_long_it_will_take(monkeypatch, capsys):
    monkeypatch.setattr("smoothjax._runs.forecast.LONG_SECONDS", 0)
    monkeypatch.setattr("smoothjax._sampling.driver.SLICE_SECONDS", 0)
    sj.certify_dataset(KEY, threshold, np.ones((5, 1)), [1] * 5, sj.Gaussian(0.5), num_samples=9900)
    said = capsys.readouterr().err
    assert re.search(r"50,000 samples take about \d+ seconds. To shorten that, stop", said)
    assert re.search(r"`estimate` gives it with error bars in about \d+ seconds", said)
