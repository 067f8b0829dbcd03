"""A table with its columns in another order gives what the model's own order gives, everywhere."""

import collections

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import smoothjax as sj
from tests.helpers import KEY

NOISE = sj.Gaussian(0.5)
# The class follows `mass` and goes against `age`, so a swap of the two changes every answer.
MASS = np.float32([2, -2, 1, -1] * 4)
FRAME = pd.DataFrame({"mass": MASS, "age": -MASS})
LABELS = (MASS > 0).astype(int)
SHUFFLED = FRAME[["age", "mass"]].assign(note="no feature")
FEW = {"num_samples": 64}
QUIET = {"progress": False}
BRIEFLY = {"epochs": 1, "loss": sj.gaussian_loss, **QUIET}


def network():
    model = sj.models.MLP(2, 2, hidden=(), rngs=nnx.Rngs(0))
    for _, variable in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        if variable.shape == (2, 2):
            variable[...] = np.float32([[-1, 1], [1, -1]])
    return model


def saved_with(frame, path):
    sj.models.save(path, network(), NOISE, inputs=frame)
    return sj.models.load(path).model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved_with(FRAME, tmp_path_factory.mktemp("frames") / "model")


def certified(model, inputs):
    return sj.certify(KEY, model, inputs, NOISE, **FEW).prediction.tolist()


def sets(model, inputs):
    calibration = sj.calibrate_sets(KEY, model, inputs, LABELS, NOISE, radius=0.01, coverage=0.5)
    return sj.predict_sets(KEY, model, inputs, calibration)


def segmented(model, inputs):
    per_pixel = nnx.Sequential(model, lambda logits: logits[:, None])
    return sj.certify_segmentation(KEY, per_pixel, inputs, NOISE, radius=0.1, class_axis=-1, **FEW)


def stepped(model, inputs):
    recipe = sj.Recipe(NOISE, loss=sj.gaussian_loss, steps=1)
    _, metrics = recipe.step(KEY, recipe.init(model), inputs, LABELS)
    return metrics


def from_loader(model, inputs):
    batches = iter([(inputs[:8], LABELS[:8]), {"x": inputs[8:], "y": LABELS[8:]}])
    return sj.certify_dataset(KEY, model, batches, None, NOISE, indices=range(16), **FEW, **QUIET)


def from_items(model, inputs):
    rows = inputs.iloc if isinstance(inputs, pd.DataFrame) else inputs
    items = collections.UserList((rows[row], label) for row, label in enumerate(LABELS))
    return sj.certify_dataset(KEY, model, items, None, NOISE, **FEW, **QUIET)


CALLS = {
    "certify": certified,
    "predict": lambda m, x: sj.predict(KEY, m, x, NOISE, **FEW),
    "sample_counts": lambda m, x: sj.sample_counts(KEY, m, x, NOISE, **FEW),
    "vote_shares": lambda m, x: sj.vote_shares(KEY, m, x, NOISE, **FEW),
    "tempered": lambda m, x: sj.vote_shares(KEY, m, x, NOISE, temperature=1.0, **FEW),
    "top_k": lambda m, x: sj.certify_top_k(KEY, m, x, LABELS, NOISE, k=1, **FEW),
    "quantile": lambda m, x: sj.certify_quantile(KEY, m, x, NOISE, radius=0.1, **FEW),
    "patch": lambda m, x: sj.certify_patch(m, x, band=1, axis=0),
    "sets": sets,
    "segmentation": segmented,
    "step": stepped,
    "estimate": lambda m, x: sj.estimate(KEY, m, x, LABELS, NOISE, **FEW, **QUIET).accuracy(0),
    "dataset": lambda m, x: sj.certify_dataset(KEY, m, x, LABELS, NOISE, **FEW, **QUIET).prediction,
    "loader": lambda m, x: from_loader(m, x).prediction,
    "items": lambda m, x: from_items(m, x).prediction,
    "noisy_logits": lambda m, x: sj.noisy_logits(KEY, m, x, NOISE, num_samples=2),
    "attack": lambda m, x: sj.attack(KEY, m, x, LABELS, NOISE, radius=0.1, num_steps=1),
    "boundary_shift": lambda m, x: sj.boundary_shift(KEY, m, x, LABELS, NOISE),
    "smoothmix": lambda m, x: sj.smoothmix_loss(KEY, m, x, LABELS, NOISE, num_steps=1),
    "catrs": lambda m, x: sj.catrs_loss(KEY, m, x, LABELS, NOISE),
    "fit": lambda m, x: nnx.state(sj.fit(KEY, m, x, LABELS, NOISE, **BRIEFLY), nnx.Param),
    "cascade": lambda m, x: sj.Cascade.calibrate(KEY, [m, m], x, NOISE, **FEW).margins,
}


@pytest.mark.parametrize("name", CALLS)
def test_columns_are_matched_by_name(model, name):
    expected = CALLS[name](model, FRAME.to_numpy())
    jax.tree.map(np.testing.assert_array_equal, CALLS[name](model, SHUFFLED), expected)


def test_the_order_matters_to_this_model(model):
    assert certified(model, SHUFFLED) == LABELS.tolist()
    assert certified(model, FRAME.to_numpy()[:, ::-1]) == (1 - LABELS).tolist()


def test_a_picture_has_the_models_axes(model):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    ax = sj.plot.decision_regions(model, SHUFFLED, labels=LABELS, ax=figure.subplots())
    np.testing.assert_array_equal(ax.collections[-1].get_offsets(), FRAME)


def test_other_kinds_of_table(model, tmp_path):
    FRAME[["age", "mass"]].assign(label=LABELS).to_csv(tmp_path / "a.csv", index=False)
    table = sj.datasets.read_table(tmp_path / "a.csv")
    assert certified(model, table.inputs[::-1]) == LABELS[::-1].tolist()
    assert certified(model, list(table.inputs)) == LABELS.tolist()
    assert certified(model, [row for _, row in SHUFFLED.iterrows()]) == LABELS.tolist()
    assert certified(model, SHUFFLED.rename(columns=str.title)) == LABELS.tolist()
    assert certified(model, pd.DataFrame(FRAME.to_numpy())) == LABELS.tolist()  # It has no titles.
    arrow = pytest.importorskip("pyarrow")
    assert certified(model, arrow.Table.from_pandas(SHUFFLED)) == LABELS.tolist()


@pytest.mark.parametrize("titles", [["age", "size"], ["mass", "mass", "age"], ["age"]])
def test_a_missing_or_repeated_column_is_named(model, titles):
    with pytest.raises(ValueError, match="does not have 'mass' exactly once"):
        certified(model, pd.DataFrame(0.0, range(2), titles))


def test_training_teaches_a_model_its_columns():
    untrained = network()
    seen = []
    trained = sj.fit(
        KEY,
        untrained,
        FRAME,
        LABELS,
        NOISE,
        validation=(SHUFFLED, LABELS),
        validation_samples=64,
        on_epoch=lambda _, metrics: seen.append(metrics["validation_accuracy"]),
        **BRIEFLY,
    )
    assert seen == [1]
    assert certified(trained, SHUFFLED) == LABELS.tolist()
    assert certified(untrained, FRAME[["age", "mass"]]) == (1 - LABELS).tolist()
    chosen = sj.train(KEY, FRAME, LABELS, NOISE, **BRIEFLY)
    assert chosen.intake.columns == ("mass", "age")


def test_saving_again_keeps_the_models_order(model, tmp_path):
    sj.models.save(tmp_path / "again", model, NOISE, inputs=SHUFFLED)
    assert certified(sj.models.load(tmp_path / "again").model, SHUFFLED) == LABELS.tolist()


def test_models_that_share_rows_must_share_their_order(model, tmp_path):
    other = saved_with(FRAME[["age", "mass"]], tmp_path / "other")
    with pytest.raises(ValueError, match="The stages get the same rows"):
        sj.Cascade([model, other], [1.0])
    with pytest.raises(ValueError, match="teacher get the same rows"):
        sj.fit(KEY, model, FRAME, LABELS, NOISE, teacher=other, **BRIEFLY)
