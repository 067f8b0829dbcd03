"""Several runs of a method at one sigma."""

import cProfile
import dataclasses
import pstats
import warnings

import numpy as np
import pytest

import smoothjax as sj
from smoothjax._reports.pairing import paired_difference, side_of
from tests.helpers import FILES
from tests.reports.helpers import at, rows, table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RADII = [[0.2, 1, 1, 1], [0.2, 0.2, 1, 1], [0.2, 0.2, 0.2, 1]]  # 75%, 50% and 25% at radius 1.


@pytest.mark.parametrize("name", ["a-0.5-seed{}", "a_seed_{}_sigma0.5", "a/seed={}/noise_0.5.tsv"])
def test_seeds_share_a_row_with_their_mean_and_spread(name):
    runs = [at(0.5, radii, name.format(k)) for k, radii in enumerate(RADII)]
    (row,) = rows(runs, group=True, intervals=True)
    names = "method", "runs", "inputs", "ACR", "r=1", "ACR standard deviation"
    assert [row[name] for name in names] == ["a", "3", "4", "0.600", "50.0", "0.200"]
    assert row["r=1 standard deviation"] == "25.0" and "r=1 low" not in row
    line = table({"a": runs}, group=True).splitlines()[2]
    assert " ".join(line.split()) == "s.d. of runs 0.0 0.200 0.0 25.0 0.0"


def test_an_envelope_takes_the_mean_of_the_seeds_and_not_the_best():
    runs = {"a": [*(at(0.5, radii) for radii in RADII), at(1.0, [0.2, 0.2, 0.2, 2])]}
    assert sj.upper_envelope(runs, [1, 2], group=True)["a"].tolist() == [0.5, 0.25]


@pytest.mark.parametrize("counts", [(4, 4), (5, 1)])
@pytest.mark.parametrize("between_seeds", [0, 0.1])
def test_the_standard_error_is_that_of_repeating_the_whole_study(counts, between_seeds):
    rng, found, run = np.random.default_rng(0), [], at(1.0, [1] * 40)
    for _ in range(400):
        hard = rng.normal(0, 0.5, 40)

        def method(count, hard=hard):
            own = 5 + hard + rng.normal(0, 0.2, 40)
            noise = rng.normal(0, between_seeds, (count, 1)) + rng.normal(0, 0.3, (count, 40))
            return side_of("a", [run] * count, list((own + noise)[..., None]), [np.zeros(1)])

        found.append(np.ravel(paired_difference(*map(method, counts))))
    differences, errors = np.transpose(found)
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(differences.std(), rel=0.15)


def test_a_difference_that_seeds_explain_is_not_significant():
    runs = {
        name: [at(1.0, [r] * 50) for r in own] for name, own in {"a": (1, 3), "b": (1, 2)}.items()
    }
    _, row = rows(runs, group=True, baseline="b")
    assert (row["ACR difference"], row["ACR standard error"]) == ("+0.500", "1.118")


def test_runs_that_are_no_seeds_of_one_method_are_refused():
    run = sj.read_run(FILES / "run-v1.tsv")

    def other(**settings):
        return dataclasses.replace(run, time=run.time + 1, settings={**run.settings, **settings})

    for runs, message in [
        ({"a": [run, run]}, "the same run"),
        ({"a": [run, other(num_samples=900)]}, "differ: num_samples"),
        ({"a": [run, other(shard=[0, 2])]}, "shards must be joined"),
        ({"a": [run, dataclasses.replace(other(), label=run.label + 1)]}, "different data sets"),
        ([run, other()], "both run-v1 at sigma 0.25"),  # Such as two methods in two folders.
    ]:
        with pytest.raises(ValueError, match=message):
            table(runs, group=True, radii=[0])


def logged(name, **settings):
    """A run of ours at sigma 0.25, with times of its own and some settings changed."""
    run = sj.read_run(FILES / "run-v1.tsv", name=name)
    time = run.time + sum(name.encode())
    return dataclasses.replace(run, time=time, settings={**run.settings, **settings})


def test_a_log_without_settings_is_no_seed_of_logs_with_them():
    ours = [logged(f"a-0.25-seed{k}", weights=str(k)) for k in range(2)]
    published = at(0.25, [0.4, 0.1, 0.5], "a-0.25", index=ours[0].index, label=ours[0].label)
    assert rows(ours, group=True, radii=[0])[0]["runs"] == "2"
    renamed = dataclasses.replace(published, name="a-0.25-seed2")
    for runs, message in [
        ([*ours, published], "both a at sigma 0.25"),
        ([*ours, renamed], "a-0.25-seed2 has no settings"),
        ({"a": [published, *ours]}, "a-0.25 has no settings"),
    ]:
        for function in (sj.report, sj.plot.certified_accuracy, sj.plot.top_probability):
            with pytest.raises(ValueError, match=message):
                function(runs, group=True)
        with pytest.raises(ValueError, match=message):
            sj.upper_envelope(runs, [0], group=True)
    assert len(rows({"a": ours, "paper": [published]}, group=True, radii=[0])) == 2


def test_logs_without_settings_must_agree_in_what_they_show():
    few = at(1.0, [2.46, 2.46, 1], "a-1-seed1")  # The ceiling of 1,000 samples.
    many = at(1.0, [3.81, 3.81, 1], "a-1-seed2")  # That of 100,000.
    with pytest.raises(ValueError, match=r"radii above 2\.46"):
        table([many, few], group=True)
    with pytest.raises(ValueError, match="both a at sigma 1"):
        table([many, at(1.0, [3.81, 3.81, 2], "a-1")], group=True)
    counted = [at(1.0, [1], count=np.array([n - 9]), num_samples=np.array([n])) for n in (99, 999)]
    with pytest.raises(ValueError, match="differ: num_samples"):
        table({"a": counted}, group=True)


def test_a_repeated_run_is_not_a_second_seed():
    warnings.filterwarnings("ignore", ".*cover different inputs")
    run = logged("first")
    rounded_otherwise = dataclasses.replace(logged("again"), radius=run.radius * 0.999)
    part = logged("part", indices="fewer").select(run.index[:2])
    published = at(1.0, np.arange(1, 21) / 10)
    timed_again = dataclasses.replace(published, time=published.time + 1)
    for runs in (
        [run, logged("again")],
        [run, rounded_otherwise],
        [run, part],
        [published, timed_again],
        [published, timed_again.select(range(10))],
        [at(1.0, np.sqrt(published.radius)), at(1.0, np.sqrt(published.radius).round(2))],
    ):
        with pytest.raises(ValueError, match="they are the same run"):
            table({"a": runs}, group=True, radii=[0])


def test_other_weights_make_a_seed_and_another_key_only_warns():
    # Both have the same three radii, as different models may on a few easy inputs.
    (row,) = rows({"a": [logged("a"), logged("b", weights="other")]}, group=True, radii=[0])
    assert row["runs"] == "2"
    with pytest.warns(UserWarning, match="same model with two keys"):
        table({"a": [logged("a"), logged("b", seed=1)]}, group=True, radii=[0])


@pytest.mark.parametrize("name", ["m{}-1", "m-{}", "m-1-seed{}"])
def test_the_work_grows_in_proportion_to_the_runs(name):
    def calls(count):
        sigmas = [k if name == "m-{}" else 1 for k in range(1, count + 1)]
        runs = [at(sigma, [1, 2 + k], name.format(k + 1)) for k, sigma in enumerate(sigmas)]
        with cProfile.Profile() as profile:
            table(runs, group=True, envelope=True, baseline="m1" if "m{}" in name else "m")
        return pstats.Stats(profile).total_calls

    calls(2)
    assert calls(200) < 11 * calls(20)
