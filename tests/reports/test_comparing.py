"""Tables by method and sigma, paired differences, and runs that must not be compared."""

import dataclasses
import re

import markdown
import numpy as np
import pytest
from scipy import stats

import smoothjax as sj
from tests.helpers import FILES
from tests.reports.helpers import at, make, rows, table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def study():
    """`ours` is better at sigma 0.5, and `base` at sigma 1."""
    return [
        at(1.0, [0.2, 0.2, 0.2, 2], "ours-1.0"),
        at(0.5, [0.2, 0.2, 1, 1], "base-0.5"),
        at(1.0, [0.2, 0.2, 2, 2], "base-1.0"),
        at(0.5, [0.2, 1, 1, 1], "ours-0.5"),
    ]


def test_each_method_has_its_own_envelope():
    found = [
        [row[name] for name in ("run", "method", "sigma", "r=1", "r=2")]
        for row in rows(study(), group=True, envelope=True)
    ]
    assert found == [
        ["ours-0.5", "ours", "0.5", "75.0", "0.0"],
        ["base-0.5", "base", "0.5", "50.0", "0.0"],
        ["ours-1.0", "ours", "1", "25.0", "25.0"],
        ["base-1.0", "base", "1", "50.0", "50.0"],
        ["upper envelope", "ours", "", "75.0", "25.0"],
        ["upper envelope", "base", "", "50.0", "50.0"],
    ]
    best = sj.upper_envelope({"a-1": study()[::3], "b": study()[1:3]}, [1, 2], group=True)
    assert {name: list(s) for name, s in best.items()} == {"a-1": [0.75, 0.25], "b": [0.5, 0.5]}
    with pytest.warns(UserWarning, match="pools ours-1.0 and base-1.0"):
        assert sj.upper_envelope(study(), [1, 2]).tolist() == [0.75, 0.5]
    with pytest.warns(UserWarning, match="no run of ours at 0.5"):
        table(study()[:3], group=True, envelope=True)


def test_the_best_at_each_sigma_is_bold_with_its_ties_as_printed():
    runs = [*study(), at(0.5, [0.2, 1, 1, 1.0001], "near-0.5")]
    text = table(runs, group=True, format="booktabs")
    bold = [re.findall(r"\\textbf\{(.*?)\}", line) for line in text.splitlines() if "&" in line]
    top = ["0.800", "100.0", "75.0"]
    assert bold == [[], top, ["100.0"], top, ["100.0"], ["1.100", "100.0", "50.0", "50.0"]]
    assert re.findall(r"\\(\w+rule|hline)", text) == ["toprule", "midrule", "midrule", "bottomrule"]
    page = markdown.markdown(table(runs, group=True, format="markdown"), extensions=["tables"])
    assert re.findall("<strong>(.*?)<", page) == [figure for line in bold for figure in line]
    plain = table(runs, format="latex", intervals=False)
    assert set(re.findall(r"\\([a-z]+)", plain)) == {"begin", "hline", "end"}


def test_differences_are_paired_by_index():
    rng = np.random.default_rng(0)
    base, order = rng.uniform(0, 2, 50), rng.permutation(50)
    ours, right = base + rng.uniform(0, 0.3, 50), rng.random(50) < 0.9
    shuffled = make(ours[order], "ours", index=order, prediction=np.where(right, 0, 1)[order])
    found, first = rows([shuffled, make(base, "base")], baseline="base")
    for column, mine, theirs, digits in [
        ("ACR", ours * right, base, 3),
        ("r=1", 100.0 * (ours * right >= 1), 100.0 * (base >= 1), 1),
    ]:
        mean = mine.mean() - theirs.mean()
        error = mean / stats.ttest_rel(mine, theirs).statistic
        assert found[f"{column} difference"] == f"{mean:+.{digits}f}"
        assert found[f"{column} standard error"] == f"{error:.{digits}f}"
        assert first[f"{column} difference"] == ""


def test_the_baseline_is_that_of_the_same_sigma():
    found = [row["r=1 difference"] for row in rows(study(), group=True, baseline="base")]
    assert found == ["", "+25.0", "", "-25.0"]
    line = table(study(), group=True, baseline="base").splitlines()[3]
    assert " ".join(line.split()) == "vs base (s.e.) +0.200 (0.200) +0.0 (0.0) +25.0 (25.0)"
    with pytest.warns(UserWarning, match="ours has no run at sigma 0.5"):
        table(study()[:3], group=True, baseline="ours")
    with pytest.warns(UserWarning) as caught:
        _, part = rows([make([1, 2, 9], "a"), make([2, 4], "b")], baseline="a")
    assert part["ACR difference"] == "+1.500" and "the 2 inputs" in str(caught[-1].message)
    assert {warning.filename for warning in caught} == {rows.__code__.co_filename}


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("cat-rs-0.25", "cat-rs"),
        ("resnet-110_sigma0.25", "resnet-110"),
        ("a/b/noise_0.25.tsv", "a/b"),
        ("sigma_0.250", "run"),
    ],
)
def test_a_sigma_in_a_name_counts_if_the_radii_bear_it_out(name, method):
    (row,) = rows(make([0.1, 0.953], name), group=True)  # 0.953 is the published logs' largest.
    assert (row["method"], row["sigma"]) == (method, "0.25")


def test_a_doubtful_sigma_is_never_silent():
    assert rows(make([0.1, 0.953], "a/noise_1.00"), group=True)[0]["sigma"] == "1"
    for run, message in [
        (make([0.953], "resnet-110"), "does not confirm"),
        (make([0.953], "run-1"), "does not confirm"),
        (make([0.953], "resnet"), "unknown"),
        (at(0.5, [0.953], "a-0.25"), "both say 0.25"),
        (at([0.5, 1], [1]), "for each feature"),
    ]:
        with pytest.raises(ValueError, match=message):
            table(run, group=True)
    logged = sj.read_run(FILES / "run-v1.tsv", name="trained-0.5")
    for run in (logged, dataclasses.replace(logged, noise=None)):
        (row,) = rows(run, group=True, radii=[0])
        assert (row["method"], row["sigma"]) == ("trained-0.5", "0.25")


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        (study(), {"baseline": "base"}, "There are: ours-1.0, base-0.5"),
        (study(), {"baseline": "base-0.5", "envelope": True}, "pool the baseline"),
        (study() * 2, {"baseline": "base-0.5"}, "exactly one run"),
        (study() * 2, {"group": True}, "both ours at sigma 1"),
        ({"ours": study()}, {}, "needs `group=True`"),
        ({"ours": "a.tsv"}, {"group": True}, "read_run"),
        ([make([1], "a"), make([1], "b")], {"baseline": "a"}, "at least 2"),
    ],
)
def test_mistakes_are_named(runs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        table(runs, **options)


def test_other_labels_mean_another_data_set():
    one = at(1.0, [1, 2, 3], "a", label=np.arange(3))
    other = dataclasses.replace(one, name="b", index=np.arange(3)[::-1])
    table([one, dataclasses.replace(other, label=np.arange(3)[::-1])])  # Only in another order.
    with pytest.warns(UserWarning, match="different data sets: their labels differ on 2 of"):
        table([one, other])
    for options in ({"baseline": "a"}, {"envelope": True}, {"group": True, "envelope": True}):
        with pytest.raises(ValueError, match="different data sets"):
            table([one, other], **options)


def test_other_fingerprints_warn_where_the_indices_are_the_same():
    run = sj.read_run(FILES / "run-v1.tsv")

    def changed(**settings):
        return dataclasses.replace(run, settings={**run.settings, **settings})

    table([run, changed(inputs="other", indices="more")], radii=[0])
    with pytest.warns(UserWarning, match="different inputs at the same indices"):
        table([dataclasses.replace(run, settings={}), run, changed(inputs="other")], radii=[0])


@pytest.mark.parametrize("format", ["text", "markdown", "csv", "latex", "booktabs"])
def test_nothing_is_read_again_as_a_number_or_as_markup(format):
    text = table({"1e3": make([1, 2]), "007": make([1, 2])}, format=format)
    assert all(piece in text for piece in ("1e3", "007", "1.500", "100.0"))
    name = r"=\hline_*"
    shown = {
        "text": name,
        "markdown": r"=\\hline\_\*",
        "csv": "'" + name,
    }.get(format, r"=\textbackslash{}hline\_{*}")
    text = table({name: study()[1:2], "b": study()[3:]}, group=True, baseline=name, format=format)
    assert text.count(shown) == (1 if format == "csv" else 2)


def test_a_preview_keeps_its_digits_and_escapes_its_name():
    run = make([0.99999, 2.5], "<b>")
    assert repr(run).split()[-5::4] == ["0.9999", "2.5"] and "<b>" not in run._repr_html_()
