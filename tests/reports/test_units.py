"""Radii in sigmas and as allowances: in runs, estimates, tables, plots and commands."""

import dataclasses
import json
import math
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import smoothjax as sj
from smoothjax._cli import main
from tests.helpers import KEY, exact_score
from tests.reports.helpers import at
from tests.reports.incomes import INCOME, NOISE, TABLE, by_income, certify_incomes

INCOME_AT_ONCE = sj.Allowance(INCOME, at_once=True)


@pytest.fixture(scope="module")
def run():
    return certify_incomes()


def scores(run):
    """What SciPy makes of the votes. The library takes a margin of 5e-5 from it."""
    return np.maximum(exact_score(run.count, run.num_samples, 0.001), 0)


def test_the_figures_in_sigmas_do_not_follow_an_ignored_unit(run):
    percent = certify_incomes(table=TABLE * [1, 100, 1], noise=sj.Gaussian([5000, 5, 0]))
    assert percent.average_radius() == pytest.approx(100 * run.average_radius(), rel=1e-4)
    for each in run, percent:
        assert np.all(each.radius_in_sigmas() <= scores(run))
        np.testing.assert_allclose(each.radius_in_sigmas(), scores(run), atol=1e-4)
        earned = (scores(run) * run.correct).mean()
        assert each.average_radius(unit="sigmas") == pytest.approx(earned, abs=1e-4)
    assert str(sj.report(run)) == str(sj.report(percent))
    assert "(in sigmas)" in sj.report(run) and "radius in sigmas" in repr(run)


def test_allowances_by_name(run):
    alone = run.allowances()
    assert list(alone) == list(TABLE)
    np.testing.assert_allclose(alone[INCOME], 5000 * scores(run), atol=0.5)
    assert np.all(alone[INCOME] <= abs(TABLE[INCOME] - 50_000))  # The true distance.
    assert not alone["married"].any()
    # Two of the three columns get noise.
    together = run.allowances(at_once=True)
    np.testing.assert_allclose(together, alone / math.sqrt(2), rtol=2e-6, atol=2e-6)
    for unit, column in (sj.Allowance(INCOME), alone), (INCOME_AT_ONCE, alone / math.sqrt(2)):
        expected = np.mean(run.correct & (column[INCOME] >= 4000))
        assert run.certified_accuracy(4000, unit=unit) == expected
        frame = sj.report(run, unit=unit, radii=[4000]).to_frame()
        assert frame["r=4000"].item() == pytest.approx(100 * expected, abs=0.05)
        assert frame["ACR"].item() == math.floor((column[INCOME] * run.correct).mean())
    assert "one column at a time" in sj.report(run, unit=sj.Allowance(INCOME))
    assert "all columns at once" in sj.report(run, unit=INCOME_AT_ONCE)
    assert "may not change: married" in run.describe_allowances(0)


@pytest.mark.parametrize("factor", [1e-6, 1e-4, 1, 1e4, 1e9])
def test_pandas_shows_no_allowance_rounded_up(run, factor):
    scaled = dataclasses.replace(run, radius=run.radius * factor)
    exact = np.outer(scaled.radius, np.float64(NOISE.sigma) / float(NOISE.sigma[1]))
    shown = np.loadtxt(scaled.allowances().to_string(header=False, index=False).splitlines())
    assert np.all(shown <= exact * (1 + 1e-12))
    np.testing.assert_allclose(shown, exact, rtol=1e-6, atol=1e-6)


def test_what_programs_read_and_given_radii_keep_the_units_of_the_inputs(run):
    plain = sj.report(run, unit="inputs")
    pd.testing.assert_frame_equal(sj.report(run).to_frame(), plain.to_frame())
    assert sj.report(run, format="csv") == sj.report(run, unit="inputs", format="csv")
    assert sj.report(run, radii=[0.05]) == sj.report(run, radii=[0.05], unit="inputs")
    assert "sigmas" not in sj.report(run, ceiling=0.05)


def test_other_noise_is_not_compared_in_sigmas_unasked():
    runs = [at([1, 2], [1, 2], "weak"), at([2, 4], [1, 2], "strong")]
    assert "sigmas" not in sj.report(runs)
    assert sj.report(runs, unit="sigmas").to_frame()["ACR"].tolist() == [1.5, 0.75]
    for pooled in {"envelope": True}, {"baseline": "weak"}:
        with pytest.raises(ValueError, match="another distance"):
            sj.report(runs, unit="sigmas", **pooled)


def test_the_average_rounds_down_and_a_ceiling_is_in_the_unit():
    run = at([0.5, 1], [0.99999, 0.99999])
    assert sj.report(run, unit="sigmas").to_frame()["ACR"].item() == 1.999
    cut = sj.report(run, unit="sigmas", ceiling=1.5, radii=[1.5, 1.6]).to_frame()
    assert cut[["ACR", "r=1.5"]].to_numpy().tolist() == [[1.5, 100]]
    assert np.isnan(cut["r=1.6"].item())


def test_a_stopped_run_gives_only_its_radii():
    run = certify_incomes(stop=sj.StopAtRadii([0.05]))
    frame = sj.report(run, unit="sigmas", radii=[0.5, 1]).to_frame()
    assert frame["r=1"].item() == pytest.approx(100 * run.certified_accuracy(0.05), abs=0.05)
    assert frame[["ACR", "r=0.5"]].isna().all(axis=None)
    with pytest.raises(ValueError, match="was not measured"):
        run.certified_accuracy(0.5, unit="sigmas")


def test_an_estimate_in_sigmas():
    x = jnp.linspace(50_100, 60_000, 200)[:, None] * jnp.array([1, 0, 0])
    least = 0.246932  # Half of it, to four digits, is 0.5001 sigmas.
    noise = sj.Gaussian([5000, least, 0])
    found = sj.estimate(KEY, by_income, x, [1] * 200, noise, num_samples=1000, progress=False)
    assert found.accuracy(1, unit="sigmas") == pytest.approx(found.accuracy(least))
    average, error = found.average_radius(unit="sigmas")
    assert (average, error) == pytest.approx(np.divide(found.average_radius(), least))
    frame = sj.report(found, unit="sigmas").to_frame()
    assert frame["ACR error of estimate"].item() == pytest.approx(error, abs=1e-3)
    assert "r=0.5" in frame and "in sigmas" in repr(found)
    heads = [line.split()[0] for line in repr(found).splitlines()[2:]]
    assert heads == ["0", "0.5", "1", "1.5", "2"]


def test_the_curve(run):
    axes = sj.plot.certified_accuracy(run)
    assert axes.get_xlabel() == "radius in sigmas"
    axes = sj.plot.certified_accuracy(run, unit=sj.Allowance(INCOME))
    axes.figure.canvas.draw()  # Read as mathematics, the title would raise.
    radii, shares = axes.lines[0].get_data()
    drawn = ~np.isnan(shares)
    earned = np.where(run.correct, run.allowances()[INCOME], -1)
    np.testing.assert_allclose(shares[drawn], (earned >= radii[drawn, None]).mean(1))


@pytest.mark.parametrize(
    ("unit", "message"),
    [
        ("sigma", "`unit` must be"),
        (sj.Allowance("age"), "does not have the column 'age'"),
        (sj.Allowance("married"), "may not change"),
    ],
)
def test_a_bad_unit_is_named(run, unit, message):
    with pytest.raises(ValueError, match=message):
        run.average_radius(unit=unit)


def test_a_log_without_its_shape_gains_it_when_it_is_resumed(tmp_path):
    """Its sigmas could be those of channels, for which fewer features move than in truth."""
    log = tmp_path / "run.tsv"
    whole = certify_incomes(path=log)
    path = Path(f"{log}.json")
    stored = json.loads(path.read_text())
    path.write_text(json.dumps({k: v for k, v in stored.items() if k not in ("shape", "columns")}))
    old = sj.read_run(log)
    assert old.allowances()["column 1"].equals(whole.allowances()[INCOME])
    with pytest.raises(ValueError, match="Repeat the call"):
        old.allowances(at_once=True)
    certify_incomes(path=log)
    assert sj.read_run(log).allowances(at_once=True).equals(whole.allowances(at_once=True))


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    TABLE.assign(label=(TABLE[INCOME] > 50_000) * 1).to_csv("people.csv", index=False)
    certify = "certify --model tests.reports.incomes:make --data people.csv --sigma 5000,0.05,0"
    certify = [*certify.split(), "--num-samples", "1000", "--quiet"]
    main([*certify, "--out", "run.tsv"])
    assert "run (in sigmas)" in capsys.readouterr().out
    run = sj.read_run("run.tsv")
    main(["report", "run.tsv", "--allowance", INCOME, "--at-once", "--radii", "4000"])
    assert capsys.readouterr().out == sj.report(run, unit=INCOME_AT_ONCE, radii=[4000])
    main(["report", "run.tsv", "--input", "0"])
    assert capsys.readouterr().out == run.describe_allowances(0) + "\n"

    main([*certify, "--out", "stopped.tsv", "--allowance", INCOME, "--stop-at", "5000"])
    assert "r=5000" in capsys.readouterr().out
    assert sj.read_run("stopped.tsv").settings["stop"]["radii"] == [0, 0.05]  # One sigma.
    with pytest.raises(SystemExit):
        main([*certify, "--out", "none.tsv", "--allowance", "age"])
    assert not Path("none.tsv").exists()
