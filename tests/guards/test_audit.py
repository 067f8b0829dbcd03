"""Models behind a callback: the samples that count are audited."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import smoothjax as sj
from tests.guards.planted import GAUSSIAN, INPUTS, check_against_truth, planted, refused
from tests.helpers import KEY, assert_same

RNG = np.random.default_rng(0)
LAYERS = RNG.normal(size=(40, 32, 32)).astype(np.float32) / 32**0.5
# A trial sees only the first four. The last has a mark in its last feature.
X = np.r_[np.full((4, 32), 0.2), [[0.2] * 31 + [99]]].astype(np.float32)


class Outside:
    """A model behind a callback, whose function can be swapped without compiling again."""

    def __call__(self, x):
        shape = jax.ShapeDtypeStruct((len(x), 2), jnp.float32)
        return jax.pure_callback(self.call, shape, x, vmap_method="sequential")

    def call(self, x):
        return np.asarray(self.function(np.array(x)), np.float32)

    def count(self, function, key=KEY, num_samples=256, **options):
        self.function = function
        options |= {"num_samples": num_samples, "batch_size": 16}
        return sj.sample_counts(key, self, X, GAUSSIAN, **options)


OUTSIDE = Outside()


def places(x):
    return np.arange(len(x))[:, None]


def deep_bfloat16(x):
    """Its rounding depends on the position at every layer, far more than a real kernel's does."""
    wobble = 1 + 2.0**-11 * np.cos(np.arange(x.size, dtype=np.float32)).reshape(x.shape)
    for weights in LAYERS:
        x = ((x + np.tanh(x @ weights)) * wobble).astype(jnp.bfloat16).astype(np.float32)
    return x @ LAYERS[0, :, :2]


def batch_norm(x):
    return (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)


def one_hot(flags):
    return np.c_[~flags, flags]


def when_marked(function):
    return lambda x: np.where(x[:, -1:] > 50, function(x), x[:, :2])


@pytest.mark.parametrize(
    "function",
    [
        deep_bfloat16,
        lambda x: deep_bfloat16(x).astype(jnp.bfloat16) + 100,
        lambda x: one_hot(deep_bfloat16(x).argmax(1) > 0),
        lambda x: x[:, :2] * (1 + 1e-5 * RNG.normal(size=(len(x), 2))),
        lambda x: np.where(x[:, :2] > 1, np.nan, np.where(x[:, 2:4] > 1, np.inf, 1)),
        lambda x: np.nan * x[:, :2],
        lambda x: one_hot(x[:, 0] + 0.002 * np.arange(len(x)) > 0.2),
    ],
)
def test_honest_callbacks_pass(function):
    assert OUTSIDE.count(function).shape == (5, 2)


HABITS = [
    lambda x: batch_norm(x)[:, :2],
    lambda x: deep_bfloat16(batch_norm(x)),
    lambda x: x[:, :2] / np.abs(x[:, :-1]).max(),
    lambda x: x[::-1, :2],
    lambda x: x[:, :2] + 0.005 * x[:, :2].mean(0),
    lambda x: x[:, :2] + places(x) % 2,
    lambda x: np.c_[batch_norm(x)[:, 0], np.full(len(x), -1e9)],
    lambda x: (x * (RNG.random(x.shape) > 0.1)) @ LAYERS[0, :, :2],
    lambda x: x[:, :2] * RNG.choice([-1, 1]),
    lambda x: one_hot(batch_norm(x)[:, 0] > 1),
]


@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_is_found_even_on_the_last_input_alone(habit):
    for function in habit, when_marked(habit):
        with refused():
            OUTSIDE.count(function)


@pytest.mark.parametrize("odd", [1, np.nan])
def test_one_odd_place_is_found(odd):
    with refused():
        OUTSIDE.count(lambda x: x[:, :2] + np.where(places(x) == 5, odd, 0))


def test_one_flip_is_not_enough_and_the_row_counts_as_it_is_alone():
    batches = itertools.count()

    def flips_once(x):
        real = len(np.unique(x, axis=0)) == 16 and next(batches) == 2
        return np.where(real & (places(x) == 3), -x[:, :2], x[:, :2])

    votes = OUTSIDE.count(flips_once, num_samples=64)
    assert next(batches) == 20
    assert_same(votes, OUTSIDE.count(lambda x: x[:, :2], num_samples=64))


@pytest.mark.parametrize(("num_samples", "audits"), [(40, 40), (1000, 64), (10_000, 100)])
def test_the_number_of_audits_is_the_one_in_the_guarantee(num_samples, audits):
    sizes = []
    OUTSIDE.count(lambda x: sizes.append(len(x)) or x[:, :2], num_samples=num_samples)
    assert sizes.count(1) - 4 == pytest.approx(5 * audits, rel=0.12 * (audits < num_samples))
    assert sizes.count(16) == 1 + -(-5 * num_samples // 16)  # One more is the trial's.


def test_misses_are_as_rare_as_the_guarantee_says():
    """One vote in 16 of the last input is changed, so its 64 audits meet 4 on average."""

    def rare(x):
        changed = (x[:, -1:] > 50) & (x[:, 2:3] > 0.2 + 0.5 * 1.534) & (np.ptp(x[:, 0]) > 0)
        return np.where(changed, -x[:, :2], x[:, :2])

    def is_missed(seed):
        try:
            return OUTSIDE.count(rare, jax.random.key(seed)) is not None
        except ValueError:
            return False

    assert sum(map(is_missed, range(30))) <= 7  # The guarantee allows (1 + 4) / e^4, or 9%.


@pytest.mark.slow
def test_under_jit_on_a_mesh_every_input_abstains(mesh):
    options = {"num_samples": 256, "batch_size": 4, "mesh": mesh}
    run = jax.jit(lambda x: sj.certify(KEY, OUTSIDE, x, GAUSSIAN, **options))
    OUTSIDE.function = lambda x: np.abs(x[:, :2]) * [0, 1]
    assert (run(X).prediction == 1).all()
    OUTSIDE.function = lambda x: when_marked(HABITS[3])(np.abs(x)) * [0, 1]
    cert = run(X)
    assert (cert.reason == sj.Reason.BAD_MODEL).all() and (cert.prediction == sj.ABSTAIN).all()


def test_a_row_that_fails_its_audit_reaches_no_log(tmp_path):
    OUTSIDE.function, path = when_marked(HABITS[3]), tmp_path / "run.tsv"
    options = {"num_samples": 256, "batch_size": 16, "chunk_size": 1, "progress": False}
    with refused():
        sj.certify_dataset(KEY, OUTSIDE, X, [0] * 5, GAUSSIAN, path=path, **options)
    assert "\n4\t" not in path.read_text()


@pytest.mark.slow
def test_no_dependence_planted_in_pytorch_gets_a_false_certificate():
    torch = pytest.importorskip("torch")
    module, refusals = torch.nn.Identity(), 0
    for seed in range(28):
        module.forward, distances, size = planted(seed, torch)
        options = {"num_samples": 2000, "batch_size": size}
        refusals += check_against_truth(
            lambda o=options: sj.certify(KEY, sj.from_torch(module), INPUTS, GAUSSIAN, **o),
            distances,
        )
    assert refusals >= 24


def test_a_mask_on_a_few_places_is_found_on_the_last_input_alone():
    with refused():
        OUTSIDE.count(when_marked(lambda x: np.where(places(x) % 5 == 4, -x[:, :2], x[:, :2])))


def test_an_offset_of_the_logits_hides_nothing():
    def model(x):
        halves = jax.pure_callback(
            lambda x: np.float16(30 + np.c_[0 * x, x - 0.5 * (x.max() - x)]),
            jax.ShapeDtypeStruct((len(x), 2), jnp.float16),
            x,
        )
        return halves.astype(jnp.float32)

    with refused():
        sj.certify(KEY, model, np.float32([[0.1]]), sj.Gaussian(0.25), num_samples=1000)


def test_a_large_output_hides_no_small_one():
    OUTSIDE.function = lambda x: np.c_[2e5 + x[:, 1], np.full(len(x), x[:, 0].max())]
    with refused():
        sj.certify_quantile(KEY, OUTSIDE, X[:1], GAUSSIAN, radius=0.1, num_samples=500)


def test_the_lanes_of_a_callers_vmap_stay_apart():
    def model(x):
        shape = jax.ShapeDtypeStruct((len(x), 2), jnp.float32)
        return jax.pure_callback(
            lambda x: x - (x.max() > 50) * np.float32([9, 0]), shape, x, vmap_method="expand_dims"
        )

    def count(x):
        return sj.sample_counts(KEY, model, x, GAUSSIAN, num_samples=8, batch_size=1)

    assert jax.vmap(count)(np.float32([[[5, 0]], [[99, 0]]]))[0, 0, 1] == 0
