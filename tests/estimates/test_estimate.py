"""`estimate` through its public names: against a full run, and with its log."""

import dataclasses
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import smoothjax as sj
from smoothjax._cli import main
from smoothjax._estimates.journal import Journal
from tests.helpers import FILES, KEY, Counted, threshold
from tests.runs.helpers import copy_stored

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NOISE = sj.Gaussian(0.5)
# Their distances from the boundary, in a mixed order. The negative ones are wrong.
X = np.linspace(-0.3, 1.8, 300, dtype=np.float32)[np.arange(300) * 7 % 300, None]
Y = np.ones(300, int)
OPTIONS = {"num_samples": 4000, "batch_size": 256, "progress": False}
RADII = [0, 0.25, 0.6, 1.0]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def estimate(path=None, key=KEY, model=threshold, x=X, y=Y, noise=NOISE, **options):
    return sj.estimate(key, model, x, y, noise, path=path, **{"budget": 500} | OPTIONS | options)


def figures(found):
    values, errors = found.accuracy(RADII)
    average, error = found.average_radius()
    return np.r_[average, values], np.r_[error, errors]


def assert_equal(first, second):
    np.testing.assert_array_equal(first.index, second.index)
    np.testing.assert_array_equal(first.num_samples, second.num_samples)
    np.testing.assert_allclose(figures(first), figures(second), rtol=1e-9)


@pytest.fixture(scope="module")
def full():
    return sj.certify_dataset(KEY, threshold, X, Y, NOISE, **OPTIONS)


def test_it_is_near_the_full_run_from_a_part_of_its_samples(full):
    model = Counted()
    found = estimate(model=model)
    values, errors = figures(found)
    assert (
        np.abs(values - [full.average_radius(), *full.certified_accuracy(RADII)]) < errors
    ).all()
    assert found.num_samples.mean() == pytest.approx(500, rel=0.15)
    assert (found.num_samples[X[:, 0] < -0.2] == 100).all()  # Another class was selected.
    # Two calls describe the model, and only the last few calls may be partly empty.
    assert found.num_samples.sum() <= model.take_rows() <= found.num_samples.sum() + 12 * 256


def test_with_every_sample_it_is_the_full_run(full):
    values, _ = figures(estimate(budget=4100))
    np.testing.assert_allclose(values, [full.average_radius(), *full.certified_accuracy(RADII)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("noise", "options"),
    [
        (sj.Laplace(0.4), {"share_noise": True}),
        (sj.Uniform(1.5), {"alpha": 0.01, "num_selection_samples": 20}),
        (sj.Gaussian([0.5]), {"context": -X[:, 0] / 2, "every": 2}),
    ],
)
def test_other_noise_and_options_give_their_full_run(noise, options, mesh):
    def model(x, shift=0):
        return threshold(x[:, 0] + shift)

    options = options | {"mesh": mesh} if "context" in options else options
    run = sj.certify_dataset(KEY, model, X, Y, noise, **OPTIONS, **options)
    exact = estimate(model=model, noise=noise, budget=10**6, **options)
    assert exact.average_radius()[0] == pytest.approx(run.average_radius())
    value, error = estimate(model=model, noise=noise, **options).average_radius()
    assert abs(value - run.average_radius()) < error


def test_inputs_and_votes_that_are_not_finite_count_as_wrong():
    def model(x):
        return jnp.where(x > 2, jnp.nan, threshold(x))

    x = np.where(np.arange(300)[:, None] % 10 == 0, np.nan, X)
    run = sj.certify_dataset(KEY, model, x, Y, NOISE, **OPTIONS)
    estimate("a.tsv", model=model, x=x, budget=4100)
    found = sj.read_run("a.tsv")
    assert found.average_radius()[0] == pytest.approx(run.average_radius())
    assert not found.num_samples[::10].any()


def test_a_larger_budget_reuses_every_sample():
    model = Counted()
    small = estimate("a.tsv", model=model, budget=300)
    model.take_rows()
    large = estimate("a.tsv", model=model, budget=900)
    added = large.num_samples - small.num_samples
    assert added.min() == 0
    checks = 4 * 4000 + 12 * 256  # Four stored inputs run again, and some calls are partly empty.
    assert added.sum() <= model.take_rows() <= added.sum() + checks
    assert_equal(large, estimate(budget=900))
    assert_equal(estimate("a.tsv", model=model, budget=300), small)
    assert_equal(sj.read_run("a.tsv"), large)  # The log keeps the larger one.


def killed(monkeypatch, after, **options):
    """Ends an estimate once it has logged so many trails, in the middle of a line."""
    append = Journal.append
    logged = []

    def dying(journal, trails):
        append(journal, trails)
        logged.extend(trails.indices)
        if len(logged) >= after:
            raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("smoothjax._sampling.driver.SLICE_SECONDS", 0)
        patch.setattr("smoothjax._runs.begun.SAVE_SECONDS", 0)
        patch.setattr(Journal, "append", dying)
        estimate("a.tsv", **options)
    Path("a.tsv").write_bytes(Path("a.tsv").read_bytes()[:-4])


def test_it_survives_kills_and_gives_no_figure_from_a_part(monkeypatch):
    for after in (100, 250, 50):  # In the pilot, and twice after it.
        killed(monkeypatch, after)
        with pytest.raises(ValueError, match="unfinished estimate"):
            sj.read_run("a.tsv")
    assert_equal(estimate("a.tsv"), estimate())
    killed(monkeypatch, 50, budget=900)
    assert_equal(sj.read_run("a.tsv"), estimate())
    assert_equal(estimate("a.tsv", budget=900), estimate(budget=900))
    assert sorted(path.name for path in Path().glob("a*")) == ["a.tsv", "a.tsv.json"]


def test_shards_merge_into_the_whole(full):
    shards = [estimate(f"{number}.tsv", shard=(number, 3)) for number in range(3)]
    assert_equal(sj.merge_runs(["2.tsv", shards[0], "1.tsv"], path="all.tsv"), estimate())
    assert_equal(sj.read_run("all.tsv"), estimate())
    with pytest.raises(ValueError, match="missing: 2"):
        sj.merge_runs(shards[:2])
    with pytest.raises(ValueError, match="differ: budget"):
        sj.merge_runs([*shards[:2], estimate("2.tsv", shard=(2, 3), budget=600)])
    with pytest.raises(ValueError, match="is an estimate and"):
        sj.merge_runs([shards[0], full])


def test_a_log_is_resumed_only_by_its_own_call():
    estimate("a.tsv")
    before = Path("a.tsv").read_bytes()
    for change in (
        {"key": jax.random.key(1)},
        {"radii": [0.3]},
        {"model": lambda x: threshold(x - 1e-3)},
    ):
        with pytest.raises(ValueError, match="cannot be resumed"):
            estimate("a.tsv", **change)
    with pytest.raises(ValueError, match="not a smoothjax run"):
        sj.certify_dataset(KEY, threshold, X, Y, NOISE, path="a.tsv", **OPTIONS)
    assert Path("a.tsv").read_bytes() == before
    copy_stored("run-v4.tsv")
    with pytest.raises(ValueError, match="not a smoothjax estimate"):
        estimate("run.tsv")


def test_the_stored_log_of_version_1_opens_and_takes_a_larger_budget():
    assert_equal(sj.read_run(FILES / "estimate-v1.tsv"), estimate(every=3))
    copy_stored("estimate-v1.tsv")
    assert_equal(estimate("run.tsv", every=3, budget=900), estimate(every=3, budget=900))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda lines: lines[:-1], "lines for 99 finished inputs"),
        (lambda lines: [*lines, "3\t1\t1\t5\t0 999\t9 9\t0.000000"], "line 102.*`misses`"),
        (lambda lines: [*lines, "3\t1\t1\t5\t0 0\t9 10\t0.000000"], "line 102.*`priorities`"),
        (lambda lines: [*lines, "3\t1\t1\t5.1e9\t0\t9\t0.000000"], "line 102, is damaged"),
    ],
)
def test_a_damaged_log_is_refused(damage, message):
    copy_stored("estimate-v1.tsv")
    Path("run.tsv").write_text("\n".join(damage(Path("run.tsv").read_text().splitlines())) + "\n")
    with pytest.raises(ValueError, match=message):
        sj.read_run("run.tsv")


def test_a_radius_that_too_few_reached_is_blank_until_the_budget_that_it_names():
    found = estimate(budget=130)
    with pytest.warns(UserWarning, match=r"radius 1.4\. .* budget of about") as said:
        values, errors = found.accuracy([0, 1.4])
    assert np.isfinite(values[0]) and np.isnan([values[1], errors[1]]).all()
    budget = int(str(said[0].message).split("about ")[1].split(".")[0].replace(",", ""))
    assert budget < 2000 and np.isfinite(estimate(budget=budget).accuracy(1.4)).all()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="first takes 100 selection samples"):
        estimate(budget=100)
    with pytest.raises(ValueError, match="`radii`"):
        estimate(radii=[-1])
    with pytest.raises(ValueError, match="nothing to estimate"):
        estimate(x=np.zeros((300, 4, 8, 1), np.float32), noise=sj.Bands(2))


def test_a_table_marks_an_estimate_and_pairs_it_with_a_run(full):
    found = estimate()
    table = sj.report({"ours": found, "full": full}, baseline="full", radii=RADII, intervals=False)
    row = table.to_frame().loc["ours (estimate)"]
    values, errors = figures(found)
    assert "standard error" in table and pd.isna(row["abstain"])
    assert row["ACR"] == pytest.approx(values[0], abs=5e-4)
    assert row["r=0.6 error of estimate"] == pytest.approx(100 * errors[3], abs=0.05)
    # The same inputs with the same noise: only the stopping is left in the paired error.
    assert abs(row["ACR difference"]) < 3 * row["ACR standard error"] < 3 * errors[0] / 2
    assert not hasattr(found, "radius") and "no certificate" in repr(found)


def test_estimates_are_seeds_and_have_bands_in_plots():
    models = [lambda x, shift=shift: threshold(x - shift) for shift in (0, 0.1)]
    seeds = [estimate(model=model) for model in models]
    row = sj.report({"ours": seeds}, group=True, radii=RADII).to_frame().iloc[0]
    averages = [seed.average_radius()[0] for seed in seeds]
    assert row["runs"] == 2 and row["ACR"] == pytest.approx(np.mean(averages), abs=5e-4)
    assert row["ACR standard deviation"] == pytest.approx(np.std(averages, ddof=1), abs=5e-4)
    with pytest.raises(ValueError, match="the same run"):
        sj.report({"ours": [seeds[0], estimate(model=models[0], budget=900)]}, group=True)

    axes = sj.plot.certified_accuracy(seeds[0])
    (line,) = axes.lines
    assert line.get_label() == "run (estimate)"
    band = axes.collections[0].get_paths()[0].vertices
    value, error = seeds[0].accuracy(0)
    assert {*band[band[:, 0] == 0, 1].round(6)} == {
        round(value - error, 6),
        round(value + error, 6),
    }


@pytest.mark.slow
def test_the_command_line_estimates_merges_and_reports(capsys):
    np.savez("data.npz", x=X, y=Y)
    Path("line.py").write_text("from tests.helpers import threshold\nmake = lambda: threshold\n")
    call = "estimate --model line:make --data data.npz --sigma 0.5 --num-samples 4000 --budget 500"
    for number in range(2):
        main(f"{call} --batch-size 256 --quiet --shard {number}/2 --out {number}.tsv".split())
    main(["merge", "0.tsv", "1.tsv", "--out", "all.tsv"])
    main(["report", "all.tsv", "--radii", "0,0.5", "--plot", "curve.png"])
    assert (
        f"{estimate().average_radius()[0]:.3f}"
        in capsys.readouterr().out.split("all (estimate)")[-1]
    )
    assert Path("curve.png").stat().st_size


@pytest.mark.slow
def test_fit_validates_with_an_estimate_and_its_errors(trained, digits):
    noise = sj.Gaussian(0.25)
    epochs = []
    model = sj.fit(
        KEY,
        trained,
        *digits.train,
        noise,
        epochs=1,
        target_radius=(0.1, 0.5),
        validation=tuple(digits.test),
        validation_samples=4000,
        validation_budget=400,
        on_epoch=lambda _, metrics: epochs.append(metrics),
        progress=False,
    )
    run = sj.certify_dataset(KEY, model, *digits.test, noise, **OPTIONS)
    truths = {
        "validation_accuracy": run.certified_accuracy(0),
        "validation_radius": run.average_radius(),
        "validation_target": run.certified_accuracy(np.linspace(0.1, 0.5, 200)).mean(),
    }
    (metrics,) = epochs
    for name, truth in truths.items():
        assert abs(metrics[name] - truth) < 2 * metrics[f"{name}_error"] < 0.06


def test_a_difference_on_few_shared_inputs_has_the_errors_of_those_inputs(full):
    found = estimate()
    few = full.select(np.arange(0, 300, 5))
    options = {"baseline": "few", "radii": [0.25, 1.4]}
    with warnings.catch_warnings(action="ignore"):  # They cover different inputs.
        whole, part = (
            sj.report({"ours": each, "few": few}, **options).to_frame().iloc[0]
            for each in (found, found.select(few.index))
        )
    for title in ("ACR difference", "ACR standard error", "r=0.25 standard error"):
        assert whole[title] == part[title]
    with pytest.raises(TypeError, match="must show its errors"):
        sj.upper_envelope([found], [0.5])


def test_a_figure_that_one_input_sways_is_shown_and_explained():
    found = estimate()
    trails = found._trails
    # The input that is least in doubt gets the luckiest coin, and then misses half of its samples.
    row = int(X.argmax())
    misses = trails.misses.copy()
    misses[row] = [0, 0, 0, 0, 0, 0, 2000]
    priorities = trails.priorities.copy()
    priorities[row, :-1] = 2**32 // found.settings["effort"] // 60  # A chance of 1 in 60.
    coin = np.where(trails.indices == row, 0, trails.coin)
    lucky = trails._replace(misses=misses, priorities=priorities, coin=coin)
    swayed = dataclasses.replace(found, _trails=lucky)

    with pytest.warns(UserWarning, match="radius 0 has a large error, most of it from one input"):
        value, error = swayed.accuracy(0)
    # It stands in for 60 of the 300 inputs.
    assert found.accuracy(0)[0] - value == pytest.approx(0.2, abs=0.01)
    assert error == pytest.approx(0.2, abs=0.01)
    with pytest.warns(UserWarning, match="from one input"):
        sj.report(swayed)
    assert "swayed by one input" in repr(swayed) and "swayed" not in repr(found)
