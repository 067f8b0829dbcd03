"""A cascade in the engine, against its plain definition."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import smoothjax as sj
from smoothjax._sampling import driver
from smoothjax._sampling.keys import Phase, input_keys, keyed_noise, phase_keys
from tests.helpers import KEY, Counted, assert_same, threshold

NOISE, RANDOM = sj.Gaussian(0.5), np.random.default_rng(0)
X = RANDOM.normal(size=(12, 4)).astype(np.float32)
W = (RANDOM.normal(size=(4, 3)) + 0.5 * RANDOM.normal(size=(3, 4, 3))).astype(np.float32)
STAGES = [lambda x, w=w: x @ w for w in W]


def by_definition(margins, average, n):
    """The votes, and the share of the rows that reach each stage, in NumPy."""
    keys, samples = (
        phase_keys(input_keys(KEY, len(X)), Phase.ESTIMATE),
        jnp.arange(n, dtype="uint32"),
    )
    rows = X[:, None] + np.stack([keyed_noise(NOISE, key, samples, (4,)) for key in keys])
    logits = np.einsum("ind,sdc->sinc", rows, W)
    logits = logits.cumsum(0) / np.arange(1, 4)[:, None, None, None] if average else logits
    sure = np.diff(np.sort(logits)[..., -2:])[..., 0] >= np.array([*margins, 0])[:, None, None]
    votes = np.take_along_axis(logits.argmax(-1), (stage := sure.argmax(0))[None], 0)[0]
    return (votes[..., None] == np.arange(3)).sum(1), [np.mean(stage >= s) for s in range(3)]


@pytest.mark.parametrize(("average", "how"), [(False, "slices"), (True, "jit"), (True, "mesh")])
def test_the_votes_are_those_of_the_definition(average, how, mesh, monkeypatch):
    monkeypatch.setattr(driver, "SLICE_SECONDS", 1e-4)

    def votes(margins):
        cascade = sj.Cascade(STAGES, margins, average=average)
        options = {"batch_size": 64, "mesh": mesh if how == "mesh" else None}
        return sj.sample_counts(KEY, cascade, X, NOISE, num_samples=500, **options)

    for margins in [1.0, 0.5], [np.inf, 0.0]:
        found = (jax.jit(votes) if how == "jit" else votes)(np.array(margins))
        np.testing.assert_array_equal(found, by_definition(margins, average, 500)[0])


@pytest.mark.slow
def test_early_stopping_with_rows_that_run_ahead_and_context():
    stages = [lambda x, scale, w=w: scale * (x @ w) for w in W]
    cascade, scale = sj.Cascade(stages, [1.0, 0.5]), np.linspace(0.5, 2, len(X))[:, None]
    options = {"num_samples": 3000, "stop": sj.StopAtRadii([0.3]), "context": scale}
    routed = sj.certify(KEY, cascade, X, NOISE, **options)
    assert_same(routed, sj.certify(KEY, lambda *both: cascade(*both), X, NOISE, **options))
    assert len(set(routed.num_samples.tolist())) > 2


@pytest.mark.slow
def test_a_later_stage_runs_only_on_its_rows_and_a_run_reports_them(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "SLICE_SECONDS", 100)
    last = Counted(STAGES[2])
    cascade, (_, shares) = (
        sj.Cascade([*STAGES[:2], last], [1.0, 0.5]),
        by_definition([1, 0.5], 0, 4000),
    )
    sj.sample_counts(KEY, cascade, X, NOISE, num_samples=4000, batch_size=64)
    assert 0 < (needed := shares[2] * 48_000) <= last.take_rows() <= 1.2 * needed + 2 * 64
    options = {"num_samples": 4000, "path": tmp_path / "run", "batch_size": 64}
    run = sj.certify_dataset(
        KEY, sj.Cascade(STAGES, [1.0, 0.5]), X, np.zeros(12, int), NOISE, **options
    )
    np.testing.assert_allclose(run.stage_shares, shares, atol=0.005)
    again = sj.certify_dataset(KEY, sj.Cascade(STAGES, [1.0, 0.5]), X, run.label, NOISE, **options)
    np.testing.assert_array_equal(again.radius, run.radius)
    with pytest.raises(ValueError, match="cannot be resumed"):
        sj.certify_dataset(KEY, sj.Cascade(STAGES, [1.0, 0.4]), X, run.label, NOISE, **options)


def test_pauses_waste_little_of_a_costly_stage(monkeypatch):
    monkeypatch.setattr(driver, "SLICE_SECONDS", 0)
    last = Counted(lambda x: STAGES[1](x) + 0 * jnp.tile(x, (1, 100)).sum(1, keepdims=True))
    options = {"num_samples": 2000, "batch_size": 64, "progress": False}
    cascade = sj.Cascade([STAGES[0], last], [1.0])
    run = sj.certify_dataset(KEY, cascade, X, np.zeros(12, int), NOISE, **options)
    needed = run.stage_shares[1] * 12 * 2100
    assert 0 < needed <= last.take_rows() <= 1.2 * needed + 10 * 64  # Ten describe the model.


def outside(function):
    def model(x):
        shape = jax.ShapeDtypeStruct((len(x), 3), x.dtype)
        return jax.pure_callback(function, shape, x, vmap_method="sequential")

    return model


@pytest.mark.slow
def test_each_stage_has_its_own_guard():
    def alone(x):  # It cannot be proved, and is honest.
        return jnp.diag(jnp.ones(len(x))) @ x @ W[0]

    def votes(*stages):
        cascade = sj.Cascade(stages, [1.0, 0.5])
        return sj.sample_counts(KEY, cascade, X, NOISE, num_samples=500, batch_size=64)

    honest = outside(lambda x: np.asarray(x) @ W[1])
    np.testing.assert_array_equal(
        votes(alone, honest, STAGES[2]), by_definition([1, 0.5], 0, 500)[0]
    )
    # The trial's batches hold four distinct rows, so only the audit can find this.
    mixing = outside(lambda x: np.asarray(x) @ W[1] * (1 - 2 * (len(np.unique(x, axis=0)) > 8)))
    with pytest.raises(ValueError, match="other rows"):
        votes(STAGES[0], mixing, STAGES[2])
    with pytest.warns(UserWarning, match="NaN among its weights"):
        assert not votes(*STAGES[:2], lambda x: x @ (W[2] * np.nan)).any()


@pytest.mark.slow
def test_gradients_and_attacks_follow_the_stage_that_answers():
    cascade, x = sj.Cascade([threshold, lambda x: threshold(x - 0.2)], [1.0]), jnp.full((1, 2), 0.4)

    def share(x):
        return sj.vote_shares(KEY, cascade, x, NOISE, num_samples=50_000)[0, 1]

    value, slope = jax.value_and_grad(share)(x)
    np.testing.assert_allclose([value, *slope[0]], [0.6554, 0.7365, 0], atol=0.02)
    moved = sj.attack(KEY, cascade, x, np.array([1]), NOISE, radius=0.3, num_steps=2)
    np.testing.assert_allclose(moved, [[0.1, 0.4]], atol=1e-5)


def test_calibration_keeps_the_radius_that_was_asked_for():
    """The first stage is wrong up to 0.3, where its lead is 0.6."""
    x, stages = np.linspace(-1, 1, 100)[:, None], [lambda x: threshold(x - 0.3), threshold]
    strict, loose = (
        sj.Cascade.calibrate(KEY, stages, x, NOISE, max_loss=loss).margins[0] for loss in (0, 0.1)
    )
    assert 0.59 < strict < 0.65 and 0.3 < loose < 0.55


def test_a_checkpoint_holds_a_cascade(tmp_path):
    nets = [sj.models.MLP(4, 3, hidden=(size,), rngs=nnx.Rngs(size)) for size in (2, 5, 7)]
    cascade = sj.Cascade([nets[0], sj.Cascade(nets[1:], [np.inf], average=True)], [0.3])
    sj.models.save(tmp_path / "model", cascade, NOISE, classes=["a", "b", "c"])
    saved = sj.models.load(tmp_path / "model")
    np.testing.assert_array_equal(saved.model(X), cascade(X))
    assert saved.intake.classes == ("a", "b", "c")
    with pytest.raises(TypeError, match="only if each stage"):
        sj.models.save(tmp_path / "other", sj.Cascade([nets[0], threshold], [1]), NOISE)


def test_the_classes_come_from_any_stage_that_names_them(tmp_path):
    net = sj.models.MLP(4, 3, hidden=(2,), rngs=nnx.Rngs(0))
    sj.models.save(tmp_path / "0", net, NOISE, inputs=X)
    sj.models.save(tmp_path / "1", net, NOISE, classes=["a", "b", "c"])
    first, last = (sj.models.load(tmp_path / name).model for name in "01")
    intake = sj.Cascade([first, last], [1]).intake
    assert (intake.classes, intake.shape) == (("a", "b", "c"), (4,))


def test_mistakes_are_named():
    for stages, margins, message in [
        (STAGES, [1], "a margin for each"),
        (STAGES[:2], [np.nan], "zero or positive"),
        ([STAGES[0], threshold], [1], "same two or more classes"),
    ]:
        with pytest.raises(ValueError, match=message):
            sj.predict(KEY, sj.Cascade(stages, margins), X, NOISE)


@pytest.mark.slow
def test_a_log_knows_the_margin_of_a_cascade_that_takes_one_batch_size(tmp_path):
    def fixed(x):
        return x.reshape(64, 4) @ W[1]

    def run(margin):
        options = {"num_samples": 100, "path": tmp_path / "run", "batch_size": 64}
        cascade = sj.Cascade([STAGES[0], fixed], [margin])
        return sj.certify_dataset(KEY, cascade, X, np.zeros(12, int), NOISE, **options)

    run(1.0)
    with pytest.raises(ValueError, match="these differ: weights"):
        run(1.001)
