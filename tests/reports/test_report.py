import csv
import dataclasses
import io

import markdown
import numpy as np
import pytest
from scipy import stats

import smoothjax as sj
from tests.helpers import FILES
from tests.reports.helpers import make, rows


def test_intervals_are_those_of_clopper_and_pearson():
    lower, upper = make([1] * 410 + [0.1] * 90).accuracy_interval([0, 0.5, 2])
    for place, hits in enumerate([500, 410, 0]):
        exact = stats.binomtest(hits, 500).proportion_ci()
        np.testing.assert_allclose([lower[place], upper[place]], exact, atol=1e-4)


def test_the_envelope_is_the_best_curve_not_the_best_for_each_input():
    runs = [make([2, 0.1, 0.1, 0.1]), make([0, 1, 1, 0])]
    assert sj.upper_envelope(runs, [0.1, 1, 2]).tolist() == [1, 0.5, 0.25]
    assert sj.report(runs, radii=[1], envelope=True).split()[-3:] == ["upper", "envelope", "50.0"]


def test_the_figures_of_a_table():
    run = make(
        [1, 0.5, 0, 2],
        prediction=np.array([0, 0, -1, 1]),
        count=np.array([999, 950, 400, 1000]),
        num_samples=np.full(4, 1000),
    )
    (row,) = csv.DictReader(io.StringIO(sj.report(run, radii=[0, 1], format="csv")))
    assert [row[name] for name in ("inputs", "abstain", "ACR", "r=0", "r=1", "r=1 high")] == [
        "4",
        "25.0",
        "0.375",
        "50.0",
        "25.0",
        "80.6",
    ]
    shares = sj.report(run, show="top_probability", intervals=False).split()[-5:]
    assert shares == ["50.0", "50.0", "25.0", "25.0", "0.0"]


def test_votes_do_not_flatter_a_run_beside_a_published_log():
    published = make([1.5], noise=sj.Gaussian(1.0))
    ours = dataclasses.replace(published, count=np.array([99]), num_samples=np.array([100]))
    table = sj.report([ours, published], show="top_probability", intervals=False).splitlines()
    assert table[1] == table[2] and table[1].split()[-4:] == ["100.0", "0.0", "0.0", "0.0"]
    first, second = sj.plot.top_probability([ours, published]).lines
    assert first.get_ydata().tolist() == second.get_ydata().tolist()


def test_names_stay_text():
    name = "=1+1|<b>*a*_b_ $x$ \\ & [c](d)\n#"
    text, tidy = (
        {
            f: sj.report({name: make([1, 2])}, radii=[0], format=f)
            for f in ("text", "markdown", "csv", "latex")
        },
        name.replace("\n", " "),
    )
    assert text["text"].splitlines()[1].startswith(tidy)
    assert list(csv.reader(io.StringIO(text["csv"])))[1][0] == "'" + tidy
    page = markdown.markdown(text["markdown"], extensions=["tables"])
    assert page.count("</td>") == 10 and not any(tag in page for tag in ("<b>", "<em>", "<a "))
    assert (
        r"\textless{}b\textgreater{}{*}a{*}\_b\_ \$x\$ \textbackslash{} \& {[}c{]}(d) \#"
        in text["latex"]
    )


def test_runs_on_different_inputs_warn_until_they_are_matched():
    runs = [make([1, 2, 3]), make([1, 2])]
    with pytest.warns(UserWarning, match="different inputs"):
        sj.report(runs)
    assert runs[0].select(runs[1].index).radius.tolist() == [1, 2]
    with pytest.raises(ValueError, match="lacks 1"):
        runs[1].select([2])
    with pytest.raises(ValueError, match="different norms"):
        sj.report([runs[0], make([1], norm=1)])


def test_figures_that_the_settings_hold_down_warn():
    run = sj.read_run(FILES / "run-v1.tsv")
    with pytest.warns(UserWarning, match="needs num_samples=5_115"):
        run.certified_accuracy([0.75])


def test_a_probability_that_the_samples_cannot_resolve_is_blank():
    run = make([1, 1], count=np.array([100, 80]), num_samples=np.array([100, 100]))
    (row,) = rows(run, show="top_probability")
    assert list(row.values())[-5:] == ["100.0", "50.0", "50.0", "", ""]


def test_the_interval_of_the_average_radius_needs_thirty_inputs():
    radii = np.arange(30) / 10
    assert "ACR low" not in rows(make(radii[1:]), intervals=True)[0]
    expected = stats.norm.interval(0.95, radii.mean(), stats.sem(radii))[0]
    assert rows(make(radii), intervals=True)[0]["ACR low"] == f"{expected:.3f}"


def test_a_notebook_gets_a_table_and_pandas_numbers():
    size = 40
    run = make(np.ones(size), "<b>=$x$", prediction=np.arange(size) % 2)
    table = sj.report(run, radii=[0.5, 2])
    assert isinstance(table, str) and "&lt;b&gt;=<span>$</span>x" in table._repr_html_()
    row = table.to_frame().loc["<b>=$x$"]
    assert row[["inputs", "ACR", "r=0.5", "r=2"]].tolist() == [40, 0.5, 50, 0]
    assert row["r=0.5 low"] < 50 < row["r=0.5 high"]
