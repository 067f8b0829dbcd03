"""Radii that a run's samples cannot reach."""

import dataclasses

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import smoothjax as sj
from tests.helpers import FILES
from tests.reports.helpers import at, make, rows, table

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*It needs")

# The radius of 500 unanimous votes at sigma 0.25 and alpha 0.001, which is 0.5513.
CEILING = 0.25 * stats.norm.ppf(0.001 ** (1 / 500))


def ours(**settings):
    """A run of 500 samples, with the radii 0.1, 0.3, 0.5 and 0.5."""
    stored = sj.read_run(FILES / "run-v1.tsv").settings
    return at(0.25, [0.1, 0.3, 0.5, 0.5], "ours", settings={**stored, **settings})


def published(name="paper-0.25"):
    """Two of its inputs are at 0.953, the ceiling of 100,000 samples."""
    return make([0.1, 0.3, 0.953, 0.953], name)


def test_a_radius_above_the_ceiling_is_blank_with_its_interval_and_difference():
    options = {"radii": [0.54, 0.56, 1], "baseline": "paper-0.25", "intervals": True}
    with pytest.warns(UserWarning, match="ours can certify at most 0.5512.*ceiling lowest"):
        own, paper = rows([ours(), published()], **options)
    assert (own["r=0.54"], own["r=0.54 difference"]) == ("0.0", "-50.0")
    assert {value for title, value in own.items() if title.startswith("r=0.56")} == {""}
    assert (paper["r=0.56"], paper["r=1"]) == ("50.0", "")


def test_a_log_that_does_not_show_its_ceiling_has_no_blank():
    for run in (published("paper"), make([0.1, 0.953], "paper-0.25")):
        assert rows(run, radii=[1])[0]["r=1"] == "0.0"
    with pytest.raises(ValueError, match="ceiling of weak is not known"):
        table([ours(), make([0.1] * 4, "weak")], ceiling="lowest")


def test_a_bound_that_shares_alpha_has_a_lower_ceiling():
    most = 0.25 * stats.norm.ppf(0.0005 ** (1 / 500))
    (row,) = rows(ours(bound="runner_up"), radii=[most - 0.001, most + 0.001])
    assert list(row.values())[-2:] == ["0.0", ""] and most + 0.001 < CEILING


@pytest.mark.parametrize("group", [False, True])
def test_runs_are_compared_at_the_lower_ceiling(group):
    runs = {"paper": published(), "ours": ours()}
    paper, own = rows(runs, radii=[0.5, 0.6], group=group, baseline="paper", ceiling="lowest")
    assert float(paper["ACR"]) == pytest.approx((0.4 + 2 * CEILING) / 4, abs=5e-4)
    assert float(own["ACR difference"]) == pytest.approx((0.5 - CEILING) / 2, abs=5e-4)
    for row in (paper, own):
        assert (row["ceiling"], row["r=0.5"], row["r=0.6"]) == ("0.5512", "50.0", "")


def test_each_sigma_has_a_lowest_ceiling_of_its_own():
    runs = [ours(), published(), make([0.1, 1, 1.91, 1.91], "paper-0.5")]
    found = [row["ceiling"] for row in rows(runs, group=True, ceiling="lowest")]
    assert [float(text) for text in found] == pytest.approx([CEILING, CEILING, 1.91], abs=2e-3)


def test_an_envelope_goes_on_with_the_runs_that_reach_a_radius():
    runs = [ours(), make([0, 0.2, 1.91, 1.91], "paper-0.5")]
    radii = [0.3, 1, 2]
    np.testing.assert_array_equal(sj.upper_envelope(runs, radii), [0.75, 0.5, np.nan])
    assert list(rows(runs, radii=radii, envelope=True)[-1].values())[-3:] == ["75.0", "50.0", ""]
    assert np.isnan(sj.upper_envelope(runs, 1, ceiling="lowest"))


@pytest.mark.parametrize(("ceiling", "ends"), [(None, [CEILING, 0.953]), ("lowest", [CEILING] * 2)])
def test_a_curve_ends_at_its_ceiling(ceiling, ends):
    ax = sj.plot.certified_accuracy([ours(), published()], ceiling=ceiling)
    plt.close("all")
    found = [line.get_xdata()[~np.isnan(line.get_ydata())].max() for line in ax.lines]
    assert found == pytest.approx(ends, abs=2e-3)


def test_a_probability_above_the_ceilings_bound_is_blank():
    """500 samples bound a probability by at most 0.001^(1/500) = 0.986."""
    paper = dataclasses.replace(published(), noise=sj.Gaussian(0.25))
    own, _ = rows([ours(), paper], show="top_probability", ceiling="lowest")
    assert list(own.values())[-5:] == ["100.0", "50.0", "", "", ""]
    assert list(rows(paper, show="top_probability")[0].values())[-1] == "50.0"
