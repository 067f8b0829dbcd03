import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import smoothjax as sj
from tests.helpers import FILES, KEY, threshold

POINTS = jnp.array([[1.0, 0.0], [0.0, 1.0]])


@pytest.fixture(autouse=True)
def drawn_with_labels():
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


def test_the_bounds_cross_at_the_marked_radius():
    least, most, mark = sj.plot.shift_bound(0.9, 0.5).lines
    crossing = least.get_xdata()[np.abs(least.get_ydata() - most.get_ydata()).argmin()]
    assert crossing == pytest.approx(mark.get_xdata()[0], abs=0.01)
    assert "0.611" in sj.plot.shifted_gaussians(0.9, 0.5, 0.5).lines[1].get_label()


@pytest.mark.parametrize("noise", [sj.Gaussian(0.5), sj.Laplace(0.5)], ids=repr)
def test_a_certified_region_is_the_ball_of_its_norm(noise):
    cert = sj.certify(KEY, threshold, POINTS, noise, num_samples=1000)
    edge, _, cross = sj.plot.certified_regions(cert, POINTS).lines
    lengths = np.linalg.norm(edge.get_xydata() - POINTS[0], noise.norm, axis=1)
    np.testing.assert_allclose(lengths, float(cert.radius[0]), rtol=2e-3)
    assert cross.get_marker() == "x"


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
