import dataclasses

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import smoothjax as sj
from tests.helpers import FILES, KEY, threshold
from tests.reports.helpers import make

POINTS = jnp.array([[1.0, 0.0], [0.0, 1.0]])


@pytest.fixture(autouse=True)
def drawn_with_labels():
    plt.close("all")  # Other tests, such as those of the guides, may leave figures open.
    yield
    for number in plt.get_fignums():
        (figure := plt.figure(number)).canvas.draw()
        assert all(ax.get_xlabel() and ax.get_ylabel() for ax in figure.axes)
    plt.close("all")


def test_curves_follow_the_run_and_mark_its_ceiling():
    run = sj.read_run(FILES / "run-v1.tsv")
    ax = sj.plot.certified_accuracy({r"_a $\nonsense$": run}, envelope=True)
    radii, shares = ax.lines[0].get_data()
    np.testing.assert_array_equal(shares[radii < 0.5], run.certified_accuracy(radii[radii < 0.5]))
    assert ax.collections[0].get_segments()[0][0, 0] == run.settings["ceiling"]
    assert len(ax.get_legend().texts) == 3
    assert sj.plot.top_probability(run).lines[0].get_ydata()[[0, -1]].tolist() == [2 / 3, 0]


def test_a_stopped_run_has_points_and_no_curve():
    full = sj.read_run(FILES / "run-v1.tsv")
    stop = {"kind": "StopAtRadii", "radii": [0, 0.35]}
    stopped = dataclasses.replace(full, name="stopped", settings={**full.settings, "stop": stop})
    with pytest.warns(UserWarning, match="pools"):
        _, points, envelope = sj.plot.certified_accuracy([full, stopped], envelope=True).lines
    for line in (points, envelope):
        assert line.get_xydata().tolist() == [[0, 2 / 3], [0.35, 1 / 3]]
        assert line.get_linestyle() == "None"
    with pytest.warns(UserWarning, match="stopped .* is left out"):
        assert len(sj.plot.top_probability([full, stopped]).lines) == 1


def test_seeds_give_their_mean_in_a_band():
    runs = [make([1] * hits + [0.1] * (4 - hits), noise=sj.Gaussian(1.0)) for hits in (1, 2, 3)]
    (ax,) = sj.plot.certified_accuracy({"a": runs}, group=True)
    assert np.interp(0.5, *ax.lines[0].get_data()) == 0.5
    x, y = ax.collections[0].get_paths()[0].vertices.T
    assert set(y[(x > 0.2) & (x < 0.9)]) == {0.25, 0.75}


def many_runs():
    """Seven methods at three sigmas. Method `m` certifies `m + 1` of 8 inputs, to 2 sigma."""
    logged = sj.read_run(FILES / "run-v1.tsv").settings
    return [
        make(
            [2 * sigma] * (m + 1) + [0] * (7 - m),
            f"method {'abcdefg'[m]}-{sigma}",
            noise=sj.Gaussian(sigma),
            settings={**logged, "ceiling": 2.1 * sigma},
        )
        for sigma in (1.0, 0.25, 0.5)
        for m in range(7)
    ]


def assert_legend_is_clear(figure):
    """Samples points along every line, and looks for them in the legend."""
    figure.draw_without_rendering()
    (legend,) = figure.legends + [ax.get_legend() for ax in figure.axes if ax.get_legend()]
    box = legend.get_window_extent()
    assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max)
    for ax in figure.axes:
        lines = [line.get_xydata() for line in ax.lines]
        for line in lines + [s for marks in ax.collections for s in marks.get_segments()]:
            points = ax.transData.transform(np.linspace(line[:-1], line[1:], 40).reshape(-1, 2))
            assert not box.count_contains(points[points[:, 1] <= ax.bbox.y1])
    return [text.get_text() for text in legend.texts]


def test_each_sigma_has_a_panel_and_each_method_a_colour():
    with pytest.warns(UserWarning, match="no run of method a at 0.25"):
        runs = [run for run in many_runs() if run.name != "method a-0.25"]
        axes = sj.plot.certified_accuracy(runs, group=True, envelope=True)
    assert [ax.get_title().split()[-1] for ax in axes] == ["0.25", "0.5", "1", "envelopes"]
    styles = {(line.get_label(), line.get_color()) for ax in axes for line in ax.lines}
    assert len(styles) == len({colour for _, colour in styles}) == 7
    for ax, radius in zip(axes, [0.4, 0.9, 1.9, 1.9], strict=True):
        for line in ax.lines:
            share = ("abcdefg".index(line.get_label()[-1]) + 1) / 8
            assert np.interp(radius, *line.get_data()) == share
    assert len(assert_legend_is_clear(axes[0].figure)) == 8
    plt.close("all")


@pytest.mark.parametrize(("count", "own_axes"), [(2, False), (21, False), (7, True)])
def test_no_line_crosses_a_legend(count, own_axes):
    ax = sj.plot.certified_accuracy(many_runs()[:count], ax=plt.axes() if own_axes else None)
    assert len(assert_legend_is_clear(ax.figure)) == count + 1
    plt.close("all")


def test_panels_can_be_the_callers_and_other_data_warn():
    runs = many_runs()[::7]
    runs[0] = dataclasses.replace(runs[0], label=np.ones(8, int))
    _, axes = plt.subplots(3)
    with pytest.warns(UserWarning, match="different data sets"):
        assert list(sj.plot.top_probability(runs, group=True, ax=axes)) == list(axes)
    with pytest.raises(ValueError, match="must hold 2 axes"):
        sj.plot.certified_accuracy(runs[1:], group=True, ax=axes[0])
    plt.close("all")


def test_the_bounds_cross_at_the_marked_radius():
    least, most, mark = sj.plot.shift_bound(0.9, 0.5).lines
    crossing = least.get_xdata()[np.abs(least.get_ydata() - most.get_ydata()).argmin()]
    assert crossing == pytest.approx(mark.get_xdata()[0], abs=0.01)
    assert "0.611" in sj.plot.shifted_gaussians(0.9, 0.5, 0.5).lines[1].get_label()


@pytest.mark.slow
@pytest.mark.parametrize("noise", [sj.Gaussian(0.5), sj.Laplace(0.5)], ids=repr)
def test_a_certified_region_is_the_ball_of_its_norm(noise):
    cert = sj.certify(KEY, threshold, POINTS, noise, num_samples=1000)
    edge, _, cross = sj.plot.certified_regions(cert, POINTS).lines
    lengths = np.linalg.norm(edge.get_xydata() - POINTS[0], noise.norm, axis=1)
    np.testing.assert_allclose(lengths, float(cert.radius[0]), rtol=2e-3)
    assert cross.get_marker() == "x"


def test_a_certified_region_follows_the_unit_of_each_feature():
    """The second feature's sigma is 10,000 times the first's, and then it has none."""
    for sigmas in ([0.5, 5000], [0.5, 0]):
        cert = sj.certify(KEY, threshold, POINTS, sj.Gaussian(sigmas), num_samples=1000)
        edge, _, _ = sj.plot.certified_regions(cert, POINTS).lines
        reach = np.abs(edge.get_xydata() - POINTS[0]).max(axis=0)
        np.testing.assert_allclose(reach, cert.radius[0] * np.array(sigmas) / 0.5, rtol=2e-3)


@pytest.mark.parametrize("noise", [None, sj.Gaussian(0.1)], ids=repr)
def test_decision_regions_meet_at_the_boundary(noise):
    left, right = sj.plot.decision_regions(
        threshold, POINTS, noise=noise, num_samples=100
    ).collections
    assert abs(left.get_paths()[0].vertices[:, 0].max()) < 0.04
    assert abs(right.get_paths()[0].vertices[:, 0].min()) < 0.04


def test_several_arrays_as_inputs_are_refused():
    with pytest.raises(TypeError, match="one array"):
        sj.plot.decision_regions(threshold, {"points": POINTS})


def test_votes_and_noisy_images():
    assert [
        bar.get_height() for bar in sj.plot.votes([3, 1], class_names=["cat", "$"]).patches
    ] == [3, 1]
    picture = (
        sj.plot.noisy_images(KEY, np.full((8, 8, 1), 0.5), sj.Gaussian(0.1), num_samples=2)
        .images[0]
        .get_array()
    )
    assert picture.shape == (8, 26) and picture[:, :8].std() == 0 < picture[:, 9:17].std()
