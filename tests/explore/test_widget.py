"""The explorer, driven from Python."""

import threading

import jax
import numpy as np
import pytest

import smoothjax as sj
from smoothjax._display import format_radius
from tests.helpers import KEY, compilations, threshold

X, NOISE = np.array([[1.0, 0], [-0.3, 1], [0, 0]], np.float32), sj.Gaussian(0.5)


@pytest.fixture(scope="module")
def widget():
    return sj.explore(threshold, X, NOISE, labels=[1, 1, 0], classes=["<b>$a$", "b"])


def choose(widget, **values):
    for name, value in (
        {"input": 0, "sigma": 1, "num_samples": 1000, "attack": 0} | values
    ).items():
        getattr(widget, name).value = value
    widget.wait()
    return widget.answer.value


def test_its_figures_are_those_of_certify_and_no_choice_compiles(widget):
    with compilations() as compiled:
        said = choose(widget, input=1, sigma=0.5, num_samples=10_000, alpha=0.01)
    cert = sj.certify(KEY, threshold, X[1:2], sj.Gaussian(0.25), num_samples=10_000, alpha=0.01)
    assert f"as &lt;b&gt;$a$ to radius {format_radius(cert.radius[0])}, which is wrong" in said
    assert f"{int(cert.count[0]):,} of 10,000 votes" in said and not compiled
    assert "Abstains: too few votes" in choose(widget, input=2, num_samples=100)


def test_an_attack_wins_only_outside_the_radius(widget):
    assert "inside the radius, the answer holds as b" in choose(widget, attack=0.9)
    assert "not inside the radius, the answer becomes &lt;b&gt;" in choose(widget, attack=2)


def test_long_work_stops_and_an_error_is_shown_in_words(widget, monkeypatch):
    started, pressed, verdict = threading.Event(), threading.Event(), type(widget._subject).verdict

    def held(*arguments):
        started.set(), pressed.wait(60)
        return verdict(*arguments)

    choose(widget)
    monkeypatch.setattr(type(widget._subject), "verdict", held)
    widget.num_samples.value = 100_000
    started.wait(60), widget.stop.click(), pressed.set(), widget.wait()
    assert "Stopped" in widget.message.value and "Certified" not in widget.answer.value
    monkeypatch.setattr(type(widget._subject), "verdict", lambda *_: int("<i>"))
    choose(widget, sigma=4, alpha=0.05)
    assert "failed. invalid literal" in widget.message.value and "<i>" not in widget.message.value


def test_it_leaves_a_picture(widget):
    choose(widget)
    bundle = widget._repr_mimebundle_()
    assert bundle["image/png"].startswith("iVBOR") and "Certified as b" in bundle["text/plain"]
    assert "application/vnd.jupyter.widget-view+json" in bundle


@pytest.mark.slow
def test_a_table_behind_a_callback_lists_the_wrong_and_the_weak_first():
    def tree(x):
        shape = jax.ShapeDtypeStruct((len(x), 2), x.dtype)
        return jax.pure_callback(lambda x: np.eye(2, dtype="f")[1 * (x[:, 2] > 0)], shape, x)

    x = np.outer([1, 0.4, -1, 0, -0.4], np.ones(5)).astype(np.float32)
    run = sj.certify_dataset(KEY, tree, x, np.ones(5, int), NOISE, num_samples=1000)
    widget = sj.explore(tree, x, NOISE, run=run)
    assert [row for _, row in widget.input.options] == [2, 4, 3, 1, 0]
    assert widget.input.label == "2, class 1, wrong"
    assert "becomes class 1" in choose(widget, input=4, attack=2.5)


def test_a_missing_batch_axis_is_named():
    with pytest.raises(ValueError, match="add a batch axis"):
        sj.explore(lambda x: x.reshape(len(x), 6) @ np.ones((6, 2)), X, NOISE)
