import errno
import fcntl
import functools
import json
import shutil
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from sklearn import datasets

import smoothjax as sj
from smoothjax._backend import tuning
from smoothjax._files.formats import read_tensors, write_tensors
from smoothjax._files.locks import locked
from smoothjax._training import state, trainer
from tests.helpers import FILES, KEY, assert_same
from tests.training.helpers import NOISE, interrupt, weights

X = np.linspace(0, 1, 128, dtype=np.float32).reshape(64, 2)
Y = (X[:, 0] > 0.5).astype(int)


def small():
    return sj.models.MLP(2, 2, hidden=(8,), mean=0.5, std=0.3, rngs=nnx.Rngs(0))


def fit(model=None, key=KEY, x=X, y=Y, noise=NOISE, **options):
    return sj.fit(key, model or small(), x, y, noise, **{"epochs": 3, "progress": False} | options)


@functools.cache
def plain():
    return weights(fit())


@pytest.mark.slow
@pytest.mark.optimised
def test_the_default_beats_gaussian_augmentation(trained, digits):
    model = sj.models.MLP((8, 8, 1), 10, hidden=(64,), mean=0.3, std=0.45, rngs=nnx.Rngs(0))
    rival = fit(model, KEY, *digits.train, epochs=40, loss=sj.gaussian_loss)
    ours, theirs = (
        sj.certify_dataset(KEY, m, *digits.test, NOISE, num_samples=2000, progress=False)
        for m in (trained, rival)
    )
    assert ours.average_radius() > theirs.average_radius() + 0.01
    assert ours.certified_accuracy(0) > 0.9


@pytest.mark.slow
def test_the_defaults_serve_a_small_table():
    x, y = datasets.load_wine(return_X_y=True)
    model, noise = (
        sj.models.MLP(13, 3, mean=x.mean(0), std=x.std(0), rngs=nnx.Rngs(0)),
        sj.Gaussian(x.std(0) / 2),
    )
    model = fit(model, KEY, x[::2], y[::2], noise, epochs=20)
    copies = x[1::2] + np.random.default_rng(0).normal(0, x.std(0) / 2, (100, *x[1::2].shape))
    answers = np.asarray(nnx.jit(lambda model: model(copies.reshape(-1, 13)))(model)).argmax(1)
    assert np.mean((answers.reshape(100, -1) == y[1::2]).mean(0) > 0.65) > 0.9


def test_the_key_decides_the_result_and_the_model_is_left_alone():
    before = weights(model := small())
    first, other = plain(), weights(fit(model, jax.random.key(1)))
    assert_same(weights(model), before)
    assert np.any(first != other) and np.any(first != before)


def test_every_step_has_new_noise_and_the_attack_warms_up():
    seen = []

    class Spy(nnx.Linear):
        def __call__(self, x):
            jax.debug.callback(lambda x: seen.append(np.array(x)), x, ordered=True)
            return super().__call__(x)

    fit(
        Spy(2, 2, rngs=nnx.Rngs(0)),
        x=0 * X,
        noise=sj.Gaussian(0.01),
        epochs=2,
        batch_size=16,
        attack=lambda key, model, x, y, noise: x + 8,
        warmup=0.5,
        augment=lambda key, x: x + 1,
    )
    jax.effects_barrier()
    np.testing.assert_allclose(np.mean(seen, (1, 2)), [3, 5, 7, 9, 9, 9, 9, 9], atol=0.01)
    assert len({batch.tobytes() for batch in seen}) == 8


def test_batch_norm_and_dropout_train_and_then_freeze():
    rngs, metrics = nnx.Rngs(0), []
    model = nnx.Sequential(
        nnx.BatchNorm(2, momentum=0.5, rngs=rngs),
        nnx.Dropout(0.2, rngs=rngs),
        nnx.Linear(2, 2, rngs=rngs),
    )
    model.eval()
    result = fit(
        model,
        loss=sj.gaussian_loss,
        optimizer=optax.sgd(0.3),
        on_epoch=lambda _, m: metrics.append(m),
    )
    norm, dropout, _ = result.layers
    np.testing.assert_allclose(norm.mean[...], 0.5, atol=0.15)
    assert dropout.rngs.count[...] - model.layers[1].rngs.count[...] == 12
    assert norm.use_running_average and dropout.deterministic
    assert [m["epoch"] for m in metrics] == [1, 2, 3] and metrics[2]["loss"] < metrics[0]["loss"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "noise, options",
    [
        (sj.Laplace(0.1), {}),
        (sj.Uniform(0.3), {"loss": sj.consistency_loss}),
        (sj.QuantizedGaussian(0.1), {"loss": sj.macer_loss}),
        (
            NOISE,
            {
                "loss": sj.gaussian_loss,
                "attack": functools.partial(sj.attack, radius=0.05, num_steps=1),
            },
        ),
    ],
)
def test_other_noise_losses_and_attacks(noise, options):
    model = fit(noise=noise, epochs=40, **options)
    assert np.mean(model(X).argmax(1) == Y) > 0.9


def test_a_loss_that_turns_nan_stops_it():
    with pytest.raises(FloatingPointError, match="epoch 1"):
        fit(optimizer=optax.sgd(1e30), loss=sj.gaussian_loss)


def test_a_step_that_cannot_fit_is_refused(monkeypatch, no_steps):
    monkeypatch.setattr(tuning, "_describe", lambda device: ("gpu", 10**9))
    with pytest.raises(ValueError, match=r"needs 12\.8 GB.*`num_samples`"):
        fit(num_samples=10**8)


def test_sizes_that_cannot_work_are_refused_before_a_step(monkeypatch):
    monkeypatch.setattr(tuning, "_describe", lambda device: ("gpu", 10**8))
    wide = sj.models.MLP(2, 2, hidden=(4096,), rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"GB.*`num_samples`"):  # Only the activations are large.
        fit(wide, num_samples=1000, loss=sj.gaussian_loss)
    with pytest.raises(ValueError, match=r"needs 16\.0 GB.*`num_inputs`"):
        fit(x=iter([(X, Y)]), y=None, target_radius=1, steps_per_epoch=1, num_inputs=2 * 10**9)
    with pytest.raises(ValueError, match="Lower `epochs`"):
        fit(epochs=10**9)


def test_the_step_is_compiled_once(caplog):
    with jax.log_compiles():
        fit(loss=sj.gaussian_loss, num_samples=1)
    assert caplog.text.count("Finished XLA compilation of jit(_flat_step)") == 1


def test_a_state_in_the_home_folder_resumes(tmp_path, monkeypatch, no_steps):
    monkeypatch.setenv("HOME", str(tmp_path))
    edited_state(tmp_path, epochs_done=3)
    assert np.any(weights(fit(state_path="~/state")) != weights(small()))


@pytest.mark.parametrize("image, classes", [((1, 4, 6), 3), ((1, 4, 4), 4), ((4, 4, 1), 3)])
def test_logits_with_the_classes_first_are_refused(image, classes, no_steps):
    pixels = image[1:] if image[0] == 1 else image[:-1]

    class First(nnx.Linear):
        def __call__(self, x):
            return jnp.moveaxis(super().__call__(x.reshape(len(x), *pixels, 1)), -1, 1)

    model, recipe = First(1, classes, rngs=nnx.Rngs(0)), sj.Recipe(NOISE, steps=1)
    x, y = np.zeros((16, *image), np.float32), np.zeros((16, *pixels), int)
    with pytest.raises(ValueError, match=r"classes first.*moveaxis"):
        fit(model, x=x, y=y)
    with pytest.raises(ValueError, match="classes first"):
        jax.eval_shape(recipe.step, KEY, recipe.init(model), x, y)


def test_it_resumes_to_the_same_weights_and_refuses_a_changed_call(tmp_path):
    path, epochs = tmp_path / "state", []
    with pytest.raises(KeyboardInterrupt):
        fit(state_path=path, on_epoch=interrupt)
    saved = path.read_bytes()
    for change, name in [
        ({"epochs": 4}, "epochs"),
        ({"x": X + 1}, "inputs"),
        ({"optimizer": optax.adamw(0.1)}, "optimizer"),
    ]:
        with pytest.raises(ValueError, match=name):
            fit(state_path=path, **change)
    assert path.read_bytes() == saved
    resumed = fit(state_path=path, on_epoch=lambda _, metrics: epochs.append(metrics["epoch"]))
    assert epochs == [2, 3]
    assert_same(weights(resumed), plain())


@pytest.fixture
def no_steps(monkeypatch):
    monkeypatch.setattr(trainer.Trainer, "step", mock.Mock(side_effect=AssertionError("A step.")))
    monkeypatch.setattr(trainer.Trainer, "step_digest", lambda *_: "")


def edited_state(folder, **changes):
    tensors, header = read_tensors(FILES / "training-v1.state")
    content = {k: v for k, v in (json.loads(header) | changes).items() if v is not None}
    write_tensors(folder / "state", tensors, state._FORMAT, content)
    return folder / "state"


def test_a_second_call_is_refused_while_the_first_runs(tmp_path, no_steps):
    trainer.Trainer.step.side_effect = lambda *_: fit(state_path=tmp_path / "state", epochs=4)
    with pytest.raises(ValueError, match=r"another run.*\.state\.lock"):
        fit(state_path=tmp_path / "state")
    with locked(tmp_path / "state"):
        assert trainer.Trainer.step.call_count == 1


def test_a_training_that_lost_its_lease_writes_no_more(tmp_path, monkeypatch):
    path, saved = tmp_path / "state", []

    def taken_over(model, metrics):
        saved.append(path.read_bytes())
        (tmp_path / ".state.lease").unlink()

    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "No flock")))
    monkeypatch.setattr(trainer.Trainer, "step", lambda *_: {})
    with pytest.raises(ValueError, match="lost the lock file"):
        fit(state_path=path, on_epoch=taken_over, loss=sj.gaussian_loss)
    assert saved == [path.read_bytes()]


def test_only_a_finished_training_can_do_with_a_read_only_folder(tmp_path, monkeypatch, no_steps):
    monkeypatch.setattr(tempfile, "TemporaryFile", mock.Mock(side_effect=PermissionError(13, "No")))
    for path in (tmp_path / "new", edited_state(tmp_path)):
        with pytest.raises(OSError, match="Cannot write"):
            fit(state_path=path)
    assert np.any(
        weights(fit(state_path=edited_state(tmp_path, epochs_done=3))) != weights(small())
    )


@pytest.mark.parametrize(
    "key, value",
    [("versions", None), *[("epochs_done", value) for value in (None, "1", -1, 4)]],
)
def test_a_damaged_state_is_named(tmp_path, no_steps, key, value):
    with pytest.raises(ValueError, match=f"state is .*damaged.*`{key}`"):
        fit(state_path=edited_state(tmp_path, **{key: value}))


def test_a_state_of_format_1_resumes_to_the_weights_of_its_release(tmp_path):
    epochs, path = [], shutil.copy(FILES / "training-v1.state", tmp_path)
    model = fit(state_path=path, on_epoch=lambda _, metrics: epochs.append(metrics["epoch"]))
    assert epochs == [2, 3] and json.loads(read_tensors(path)[1])["format_version"] == 4
    np.testing.assert_allclose(
        weights(model)[:4], [-0.015181, -0.024726, -0.024522, -0.020496], atol=1e-5
    )


class Keyed(nnx.Module):
    """Holds the key that it was given. `training-v3.state` is its first epoch."""

    def __init__(self, key):
        self.network, self.rngs = small(), nnx.Rngs(key)

    def __call__(self, x):
        return self.network(x * jax.random.bernoulli(self.rngs(), 0.9, x.shape))


def test_a_state_holds_no_secret_key(tmp_path):
    words, path = np.uint32([0x9E3779B9, 0x7F4A7C15]), tmp_path / "state"
    key, old = jax.random.wrap_key_data(words), shutil.copy(FILES / "training-v3.state", tmp_path)
    whole = fit(Keyed(key), key, loss=sj.gaussian_loss, state_path=path)
    texts = [f"{n:{base}}" for n in (*words, 0x9E3779B97F4A7C15) for base in "dx"]
    for secret in (*map(str.encode, texts), *(word.tobytes() for word in words)):
        assert secret not in path.read_bytes()
    with pytest.raises(ValueError, match="differ: key"):
        fit(Keyed(key), KEY, loss=sj.gaussian_loss, state_path=path)
    resumed = fit(Keyed(key), key, loss=sj.gaussian_loss, state_path=old)
    np.testing.assert_allclose(weights(resumed), weights(whole), atol=1e-5)
    assert resumed.rngs() == whole.rngs()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"y": Y + 1}, "from 0 to 1"),
        ({"y": Y - 1}, "from 0 to 1"),
        ({"y": Y[1:]}, "each of the 64 inputs"),
        ({"y": 0.5 * Y}, "integers"),
        ({"y": Y.astype(str)}, "Number the classes"),
        ({"x": X * np.nan}, "NaN"),
        ({"epochs": 0}, "`epochs`"),
        ({"warmup": 5}, "`warmup`"),
        ({"attack": "smoothadv"}, "`attack`"),
        ({"num_samples": 1}, "at least 2"),
        ({"model": jnp.sin}, "NNX"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**options)
