"""`train` with data that get no noise, and the checkpoint of what it returns."""

import numpy as np
import pandas as pd
import pytest

import smoothjax as sj
from tests.helpers import KEY

NOISE = sj.Gaussian(0.25)
RANDOM = np.random.default_rng(0)
X = RANDOM.choice(np.float32([-1, 1]), (256, 1))
# Far from 0, so that the network learns nothing from the year unless it standardises it.
CONTEXT = {"year": RANDOM.choice([2020, 2021], 256), "extra": pd.DataFrame(0.0, range(256), ["a"])}
LABELS = ((X[:, 0] > 0) != (CONTEXT["year"] == 2020)).astype(int)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    options = {"epochs": 10, "loss": sj.gaussian_loss, "progress": False}
    trained = sj.train(KEY, X, LABELS, NOISE, context=CONTEXT, **options)
    path = tmp_path_factory.mktemp("context") / "model"
    sj.models.save(path, trained, NOISE, inputs=X)
    return sj.models.load(path).model


def test_the_loaded_model_uses_its_context(model):
    cert = sj.certify(KEY, model, X, NOISE, context=CONTEXT, num_samples=100)
    assert cert.prediction.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    "context, message",
    [
        (None, "context with 2 numbers for each input, but got none"),
        (X, "context with 2 numbers for each input, but got 1"),
        ({"date": CONTEXT["year"], "extra": CONTEXT["extra"]}, r"context of \('extra.a', 'year'\)"),
    ],
)
def test_another_context_is_refused(model, context, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sj.certify(KEY, model, X, NOISE, context=context, num_samples=100)


def test_a_gap_in_the_context_is_refused_before_training():
    with pytest.raises(ValueError, match="`context` holds NaN"):
        sj.train(KEY, X, LABELS, NOISE, context=X * np.nan)
