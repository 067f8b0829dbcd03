"""Split, merged, extended and reanalyzed runs equal fresh ones."""

import dataclasses
import io
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import beta, norm

import smoothjax as sj
from smoothjax._cli import main
from smoothjax._runs.columns import header, lines
from smoothjax._runs.reading import parse_log
from tests.helpers import FILES, Counted
from tests.runs.helpers import POINTS as X
from tests.runs.helpers import (
    STOP,
    assert_equal,
    copy_stored,
    make_old,
    rows,
    run,
    run_line,
)
from tests.runs.helpers import close_classes as model


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*unfinished line")
@pytest.mark.parametrize("options", [{}, {"stop": STOP, "indices": range(13, 0, -1)}])
def test_shards_merge_into_the_unsplit_run(options):
    whole = run("whole.tsv", **options)
    shards = [run(f"{k}.tsv", shard=(k, 4), **options) for k in range(4)]
    assert_equal(sj.merge_runs(shards[::-1]), whole)
    Path("0.tsv").write_bytes(Path("0.tsv").read_bytes()[:-9])  # As after a kill.
    with pytest.raises(ValueError, match=r"missing: 2, 3; shard 0 \(0.tsv\) has \d of its"):
        sj.merge_runs(["0.tsv", "1.tsv"])
    run("0.tsv", shard=(0, 4), **options)
    for _ in range(2):
        main(["merge", "2.tsv", "0.tsv", "3.tsv", "1.tsv", "--out", "merged.tsv"])
    assert rows("merged.tsv") == rows("whole.tsv")
    assert Path("merged.tsv.json").read_text() == Path("whole.tsv.json").read_text()
    with pytest.raises(ValueError, match="exists"):
        sj.merge_runs(shards, path="1.tsv")
    with pytest.raises(ValueError, match="shard"):
        run("1.tsv", shard=(2, 4), **options)


def test_a_shard_may_be_empty():
    for k in range(4):
        run(f"{k}.tsv", shard=(k, 4), every=5)
    assert_equal(sj.merge_runs(sj.read_run(f"{k}.tsv") for k in range(4)), run(every=5))


CHANGES = [
    ({"key": jax.random.key(1)}, "seed"),
    ({"noise": sj.Gaussian(0.5)}, "noise"),
    ({"num_selection_samples": 50}, "num_selection_samples"),
    ({"x": np.r_[X[:12], X[12:] + 1e-3]}, "inputs"),
    ({"y": X.argmin(1)}, "labels"),
    ({"stop": STOP}, "stop"),
]


@pytest.mark.parametrize("change, name", [*CHANGES, ({"alpha": 0.01}, "alpha")])
def test_shards_of_different_runs_are_refused(change, name):
    with pytest.raises(ValueError, match=f"differ: {name}"):
        sj.merge_runs([run(shard=(0, 2)), run(shard=(1, 2), **change)])


def test_other_mistakes_with_shards_are_named():
    first, second = run(shard=(0, 2)), run(shard=(1, 2))
    other = {**second.settings, "operations": "another"}
    for shards, message in [
        ([first, first], "are shard 0"),
        ([run(shard=(0, 10**9))], "19, 20 and 999,999,979 more"),
        ([first, run(shard=(1, 3))], "one of 2 shards, run of 3"),
        ([first, dataclasses.replace(second, settings=other)], "operations"),
        ([first, dataclasses.replace(second, index=second.index[::-1])], "sorted or edited"),
        ([first, dataclasses.replace(second, settings={})], "no settings"),
    ]:
        with pytest.raises(ValueError, match=message):
            sj.merge_runs(shards)
    with pytest.raises(ValueError, match="count from 0"):
        run(shard=(2, 2))
    with pytest.raises(TypeError, match="two integers"):
        run(shard=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "before, after",
    [
        ({"num_samples": 40}, {"bound": "runner_up"}),
        ({"num_samples": 40, "every": 3}, {"shard": (1, 2), "alpha": 0.01}),
        ({"every": 2, "alpha": 0.1}, {"indices": [5, 4, 3, 2]}),
        ({"every": 2, "stop": STOP}, {"stop": STOP}),
        ({"num_samples": 70, "share_noise": True, "every": 2}, {"share_noise": True}),
    ],
)
def test_an_extended_run_equals_a_fresh_one(before, after):
    run("old.tsv", **before)
    fresh = run(**after)
    assert_equal(run("new.tsv", reuse="old.tsv", **after), fresh)
    Path("new.tsv").write_text("".join(Path("new.tsv").read_text().splitlines(True)[:3]))
    assert_equal(run("new.tsv", reuse="old.tsv", **after), fresh)
    assert_equal(sj.read_run("new.tsv"), fresh)


def test_only_what_is_new_is_paid_for():
    counted, x = Counted(), X[:4, :1]
    options = {"model": counted, "x": x, "y": [0] * 4}
    run("old.tsv", num_samples=1000, every=2, **options)
    overhead = counted.take_rows() - 2 * 1100
    run(reuse="old.tsv", num_samples=10_000, **options)
    checks = 2 * 1000 + 200  # The stored samples again, and the behaviour on the earlier inputs.
    assert 0 <= counted.take_rows() - (2 * 9000 + 2 * 10_100) <= overhead + checks


@pytest.mark.parametrize("change, name", [*CHANGES, ({"num_samples": 399}, "cut back")])
def test_a_log_of_other_samples_is_not_reused(change, name):
    run("old.tsv", every=2)
    with pytest.raises(ValueError, match=name):
        run("new.tsv", reuse="old.tsv", **change)
    assert not Path("new.tsv").exists()


def test_other_mistakes_with_reuse_are_named():
    run("old.tsv", shard=(0, 2))
    with pytest.raises(ValueError, match="merge its shards"):
        run(reuse="old.tsv", every=2)
    with pytest.raises(ValueError, match="must differ"):
        run("old.tsv", reuse="./old.tsv")
    with pytest.raises(TypeError, match="path of a log"):
        run(reuse=sj.read_run("old.tsv"))
    with pytest.raises(ValueError, match="operations"):
        run(reuse="old.tsv", model=lambda x: model(x) * 1.001)


def test_a_log_of_format_1_gives_its_rows_but_no_votes():
    old, options = FILES / "run-v1.tsv", {"indices": [0, 10, 29, 59]}
    fresh = run_line(**options)
    more = run_line("more.tsv", reuse=old, **options)
    assert more.count.tolist() == fresh.count.tolist() and more.time[0] == 1.559468
    assert_equal(sj.read_run("more.tsv"), more)
    with pytest.warns(UserWarning, match="3 rows .* version 1"):
        larger = run_line(reuse="more.tsv", num_samples=600, **options)
    assert_equal(larger, run_line(num_samples=600, **options))


@pytest.mark.parametrize("options", [{"alpha": 0.1}, {"alpha": 1e-6}, {"bound": "runner_up"}])
def test_a_reanalyzed_run_equals_a_fresh_one(options, capsys):
    first, fresh = run("run.tsv"), run(**options)
    main(["report", "run.tsv", *(f"--{name}={value}" for name, value in options.items())])
    assert capsys.readouterr().out == sj.report(fresh)
    assert (first.prediction != fresh.prediction).any()
    assert_equal(sj.read_run("run.tsv").reanalyze(**options), fresh)
    sj.merge_runs(first.reanalyze(**options), path="saved.tsv")
    assert_equal(sj.read_run("saved.tsv"), fresh)


def test_reanalyzed_radii_are_just_below_scipys():
    result = run().reanalyze(alpha=0.02)
    exact = 0.25 * norm.ppf(beta.ppf(0.02, result.count, 401 - result.count))
    shortfall = np.maximum(exact, 0) - result.radius
    assert result.radius.any() and shortfall.min() >= 0 and shortfall.max() < 3e-5


def test_what_cannot_be_reanalyzed_is_named():
    with pytest.raises(ValueError, match="stopped early"):
        run(stop=STOP).reanalyze(alpha=0.01)
    with pytest.raises(ValueError, match="alpha"):
        run().reanalyze(alpha=0.5)
    with pytest.raises(ValueError, match="no votes"):
        dataclasses.replace(run(), settings={}).reanalyze()


@pytest.mark.filterwarnings("ignore:Accuracy is")
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("stop", [None, STOP])
def test_radii_that_were_rounded_up_are_lowered_and_not_resumed(stop, version):
    options = {"x": np.tile(X, (8, 1)), "y": np.tile(X.argmax(1), 8), "stop": stop}
    true = run("run.tsv", **options)
    make_old("run.tsv", version)
    assert run("run.tsv", **options).radius.tolist() == true.radius.tolist()
    assert stop is None or (true._look_samples < true.num_samples).any()

    make_old("run.tsv", version)
    table = pd.read_csv("run.tsv", sep="\t").round({"radius": 2})
    table.to_csv("run.tsv", sep="\t", index=False, float_format="%.6f")
    assert (table["radius"] > true.radius).any()
    with pytest.warns(UserWarning, match="above what their counts prove"):
        assert (sj.read_run("run.tsv").radius <= true.radius).all()
    with pytest.raises(ValueError, match="above what their counts prove"):
        run("run.tsv", **options)
    if version == 2:
        with pytest.warns(UserWarning, match="lowered"):
            assert_equal(run(reuse="run.tsv", **options), true)


@pytest.mark.parametrize(
    "column, value, message",
    [
        ("count", 1, "`votes`"),
        ("votes", "0=4OO", "`votes`"),
        ("candidate", 7, "`votes`"),
        ("look_count", 390, "`look_count`"),
        ("num_samples", 500, "`num_samples`"),
    ],
)
def test_columns_that_contradict_each_other_are_named(column, value, message):
    run("run.tsv")
    table = pd.read_csv("run.tsv", sep="\t")
    table.loc[2, column] = value
    table.to_csv("run.tsv", sep="\t", index=False)
    with pytest.raises(ValueError, match=f"line 4: {message}"):
        sj.read_run("run.tsv")


@pytest.fixture(scope="module")
def stored():
    return sj.read_run(FILES / "run-v2.tsv")


@pytest.mark.filterwarnings("ignore:.*unfinished line")
@settings(max_examples=15, derandomize=True, deadline=None)
@given(cut=st.integers(2, 90))
def test_a_log_that_was_cut_anywhere_gives_only_whole_rows(stored, cut):
    text = (FILES / "run-v2.tsv").read_text()[:-cut]
    found, _ = parse_log(text, Path("cut"), stored.settings, stored.noise)
    assert lines(found) == lines(stored)[: len(found)] and len(found) >= text.count("\n") - 1


def test_a_log_of_format_2_opens_and_resumes_with_the_rows_that_wait(stored):
    assert_equal(dataclasses.replace(run(every=4), settings=stored.settings), stored)
    for suffix in (".json", ".waiting"):
        shutil.copy(FILES / f"run-v2.tsv{suffix}", f"run.tsv{suffix}")
    Path("run.tsv").write_text(header(2))
    resumed = run("run.tsv", every=4)
    assert_equal(dataclasses.replace(resumed, settings=stored.settings), stored)
    assert resumed.time[-1] == stored.time[-1]


def test_a_shard_is_not_reported_as_the_whole():
    shards = [run(shard=(k, 2)) for k in range(2)]
    for runs in (shards[:1], shards):
        with pytest.warns(UserWarning, match="only shard 0 of 2") as caught:
            sj.report(runs, radii=[0])
        assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_a_tiny_run_gets_no_impossible_interval_or_radius():
    whole = run()
    one = whole.select(whole.index[whole.correct][:1])
    assert "nan" not in sj.report(one)
    most, zeros = whole.settings["ceiling"], np.zeros(30, int)
    near = sj.Run(
        name="nearly unanimous",
        index=np.arange(30),
        label=zeros,
        prediction=zeros,
        time=zeros,
        radius=np.r_[0, [most] * 29],
        settings=whole.settings,
    )
    high = pd.read_csv(io.StringIO(sj.report(near, format="csv")))["ACR high"][0]
    assert high == round(whole.settings["ceiling"], 3)
    assert "r=1" not in sj.report(dataclasses.replace(whole, label=whole.prediction + 1))


@pytest.mark.filterwarnings("error")
def test_a_log_with_an_input_that_is_not_finite_is_read_resumed_and_extended():
    x = np.where(np.arange(14)[:, None] == 3, np.nan, X)
    first = run("first.tsv", x=x, num_samples=100)
    assert first.num_samples[3] == 0 and first.prediction[3] == sj.ABSTAIN
    assert_equal(first, sj.read_run("first.tsv"))
    assert_equal(first, run("first.tsv", x=x, num_samples=100))
    assert_equal(run(x=x), run(x=x, reuse="first.tsv"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:200],
        lambda text: "\0" * len(text),
        lambda text: text.replace('"rows": [', '"rows": [7, '),
        lambda text: text.replace("0.0248814", "0.03"),
        lambda text: text.replace("1=134", "1=l34"),
    ],
)
def test_a_damaged_file_of_waiting_rows_does_not_block_a_resume(stored, damage):
    copy_stored("run-v2.tsv")
    log, waiting = Path("run.tsv"), Path("run.tsv.waiting")
    log.write_text("".join(log.read_text().splitlines(True)[:2]))
    waiting.write_text(damage(waiting.read_text()))
    with pytest.warns(UserWarning, match="waiting is damaged"):
        resumed = run("run.tsv", every=4)
    assert resumed.count.tolist() == stored.count.tolist() and not waiting.exists()
    assert resumed.time[0] == stored.time[0]


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    first = run("~/a.tsv")
    run(Path("~/b.tsv"), reuse="~/a.tsv")
    sj.merge_runs("~/b.tsv", path="~/c.tsv")
    assert_equal(sj.read_run("~/c.tsv"), first)
    assert list(tmp_path.iterdir()) == [home]
