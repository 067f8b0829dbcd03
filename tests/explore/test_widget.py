"""The explorer, driven from Python."""

import functools
import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import smoothjax as sj
from smoothjax._display import format_radius
from tests.explore.helpers import (
    LOAN_SIGMAS,
    POINTS,
    behind_callback,
    lender,
    loans,
    markup_of,
    table_of,
    text_of,
)
from tests.helpers import KEY, compilations, threshold

NOISE = sj.Gaussian(0.5)
LABELS = [1, 1, 0, 0, 1, 1]


def assert_alike(first, second):
    """Code that was compiled with other options may differ in the last bit."""
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-6), first, second)


@pytest.fixture(scope="module")
def opened():
    return sj.explore(threshold, POINTS, NOISE, labels=LABELS, classes=["<b>$a$", "b"], attack=1)


@pytest.fixture
def choose(opened):
    """Sets some controls, and all others to their usual values."""

    def choose(**values):
        usual = {"index": 0, "sigma": 0.5, "num_samples": 1000, "alpha": 0.001, "attack": 0}
        opened.choose(**usual | values)
        return text_of(opened)

    return choose


def test_its_figures_are_those_of_certify_and_no_choice_compiles(opened, choose):
    with compilations() as compiled:
        said = choose(index=1, sigma=0.123, num_samples=2345, alpha=0.02, attack=0.5)
    assert not compiled
    options = {"num_samples": 2345, "alpha": 0.02, "batch_size": 100}
    cert = sj.certify(KEY, threshold, POINTS[1:2], sj.Gaussian(0.123), **options)
    assert_alike(opened.result().certificate, cert)
    assert f"as <b>$a$ to radius {format_radius(cert.radius[0])}. That is wrong" in said
    assert f"{int(cert.count[0]):,} of 2,345 votes" in said
    assert "<b>$a$" not in markup_of(opened)


def test_an_attack_changes_the_answer_only_outside_the_radius(opened, choose):
    assert "inside the certified region, the answer holds as b" in choose(attack=0.8)
    assert opened.result().answer_changed is False
    assert "outside the certified region, the answer changes to <b>$a$" in choose(attack=2)
    result = opened.result()
    length = 2 * float(result.certificate.radius[0])
    # The boundary is straight to the left, and the radius grows one for one with the distance.
    np.testing.assert_allclose(result.perturbation, [[-length, 0]], atol=1e-5)
    np.testing.assert_allclose(result.attacked, result.input + result.perturbation, atol=1e-6)
    np.testing.assert_allclose(result.gradient, [[1, 0]], atol=0.2)
    assert result.answer_changed
    assert result.attacked_votes[0, 0] > 800


def test_too_few_votes_are_no_changed_answer(opened, choose):
    """An attack of length 1 ends on the boundary, where either class leads only by chance."""
    choose(num_samples=100)
    radius = float(opened.result().certificate.radius[0])
    said = choose(num_samples=100, attack=1 / radius)
    assert "too few votes to tell the answer" in said
    assert "not a changed answer" in said
    assert opened.result().answer_changed is False
    assert "none for an attack to change" in choose(index=2, attack="shortest")


@pytest.mark.parametrize(("num_samples", "slack"), [(100, 0.45), (100_000, 0.04)])
def test_the_true_radius_is_between_the_certificate_and_the_shortest_attack(
    opened, choose, num_samples, slack
):
    """The true radius is 0.6. A clear lead of n votes needs about 5 sigma / sqrt(n) more."""
    said = choose(index=4, num_samples=num_samples, attack="shortest")
    result = opened.result()
    radius = float(result.certificate.radius[0])
    assert radius < 0.6 < result.attack_length < 0.6 + slack
    # The search makes up to 12 tests, which share alpha.
    assert stats.binomtest(int(result.attacked_votes[0, 0]), num_samples).pvalue < 0.001 / 12
    low, high = re.search(r"true radius is between ([\d.]+) and (\d\.\d+)", said).groups()
    assert radius - 1e-3 < float(low) <= radius
    assert result.attack_length <= float(high) < result.attack_length + 1e-3


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"index": 6}, "from 0 to 5"),
        ({"index": -1}, "from 0 to 5"),
        ({"sigma": -1}, "must be positive"),
        ({"num_samples": 5}, "at least 10"),
        ({"alpha": 0.5}, "probability of a wrong answer"),
        ({"attack": "short"}, "shortest"),
    ],
)
def test_a_bad_value_is_named(opened, values, message):
    with pytest.raises(ValueError, match=message):
        opened.choose(**values)


def test_a_bad_typed_value_leaves_no_old_answer(opened, choose):
    choose()
    opened.num_samples.value = 10.5
    assert "Failed: The number of samples must be an integer" in text_of(opened)
    assert "Certified" not in text_of(opened)
    with pytest.raises(TypeError, match="must be an integer"):
        opened.result()


@pytest.mark.slow
def test_a_model_that_is_stopped_or_fails_has_a_true_status():
    started = threading.Event()
    released = threading.Event()

    def fragile(x):
        if x[:, 1].mean() > 50:
            raise KeyError("no <such> region")
        if x[:, 1].mean() < -50:
            started.set()
            released.wait(60)
        return x[:, 0] > 0

    rows = np.float32([[2, 0, 0], [1, 100, 0], [1, -100, 0]])
    explorer = sj.explore(behind_callback(fragile), rows, NOISE, attack="shortest")
    # All votes agree at 4 sigmas from the boundary, and the attack must still find the way.
    assert explorer.result().gradient_of == "share of the votes"
    assert 2 < explorer.result().attack_length < 2.3

    explorer.choose(index=1, attack=0)
    said = text_of(explorer)
    assert "Failed: KeyError: 'no <such> region' Browsing" in said
    assert "…" not in said

    explorer.choose(index=2)
    started.wait(60)
    explorer._worker.button.click()
    released.set()
    assert "Stopped." in text_of(explorer)
    assert "…" not in text_of(explorer)
    with pytest.raises(RuntimeError, match="was stopped"):
        explorer.result()
    explorer._worker.button.click()
    assert "Certified as class 1" in text_of(explorer)


def test_a_table_has_names_allowances_and_a_ranking_that_no_unit_changes():
    frame = loans()
    explorer = sj.explore(lender, frame, sj.Gaussian(LOAN_SIGMAS), attack="shortest")
    table = table_of(explorer)
    assert list(table)[:3] == ["income", "age", "<i>$rate$"]
    assert list(table)[-1] == "region"
    assert len(table) == 15
    assert table["region"][2:] == ["may not change", "may not change", "", "0"]

    result = explorer.result()
    value, _, alone, at_once, effect, _ = table["income"]
    assert (value, effect) == ("60,000", "↑")
    for cell, allowances in [
        (alone, result.certificate.allowances()),
        (at_once, result.certificate.allowances(at_once=True)),
    ]:
        shown = float(cell.removeprefix("± ").replace(",", ""))
        assert 0.99 * allowances[0, 13] < shown <= allowances[0, 13]
    # The lead is 1.5, and one sigma moves it by at most |(3, 2, 1)| / 2.
    true_radius = 1.5 / (np.sqrt(14) / 2)
    in_sigmas = result.certificate.radius_in_sigmas()[0]
    assert in_sigmas < true_radius < result.attack_length < true_radius + 0.25
    assert f"to radius {format_radius(in_sigmas)} sigmas" in text_of(explorer)


@pytest.mark.slow
def test_an_estimator_has_its_own_labels_and_categories():
    frame = loans()[["income", "age"]].assign(home=["<own>", "rent"] * 100)
    labels = np.where(frame.income > 50_000, "granted", "refused")
    encoder = make_column_transformer((OneHotEncoder(), ["home"]), remainder="passthrough")
    tree = make_pipeline(encoder, DecisionTreeClassifier(max_depth=1)).fit(frame, labels)
    model = sj.from_function(tree, independent_rows=True, like=frame)
    noise = sj.Gaussian([5000, 0.01, 0])
    run = sj.certify_dataset(KEY, model, frame, labels, noise, num_samples=100, every=50)
    explorer = sj.explore(model, frame, noise, labels=labels, run=run, index=0, attack="shortest")
    assert "Certified as granted" in text_of(explorer)
    table = table_of(explorer)
    assert table["home"][:3] == ["<own>", "", "may not change"]
    # Votes under so little noise give age a gradient that is large, and all chance.
    assert [cells[4] for cells in table.values()] == ["↑", "", ""]
    assert list(table) == ["income", "age", "home"]
    boundary = tree[-1].tree_.threshold[0]
    assert boundary - 1500 < explorer.result().attacked[0, 0] < boundary


def test_two_models_are_shown_on_one_input():
    def shifted(x):
        return threshold(x - jnp.array([0.7, 0]))

    explorer = sj.explore(
        threshold, POINTS, NOISE, compare=shifted, compare_noise=sj.Gaussian(0.25)
    )
    assert "Both models answer class 1" in text_of(explorer)
    explorer.choose(index=4, sigma=0.25)
    assert "certified as different classes" in text_of(explorer)
    options = {"num_samples": 1000, "batch_size": 100}
    cert = sj.certify(KEY, shifted, POINTS[4:5], sj.Gaussian(0.125), **options)
    assert_alike(explorer.result(second=True).certificate, cert)


def test_a_missing_batch_axis_is_named():
    with pytest.raises(ValueError, match="add a batch axis"):
        sj.explore(lambda x: x.reshape(len(x), 12) @ np.ones((12, 2)), POINTS, NOISE)
