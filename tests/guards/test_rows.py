"""JAX models whose rows are not proved independent: each row runs alone, and mistakes are named."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import smoothjax as sj
from smoothjax._sampling.keys import Phase, input_keys, keyed_noise, phase_keys
from tests.guards.planted import GAUSSIAN, INPUTS, check_against_truth, planted, refused
from tests.helpers import KEY, assert_same, column, compilations, threshold

NOISE = sj.Gaussian(0.5)
certify = functools.partial(sj.certify, KEY, noise=NOISE, num_samples=2000)
count = functools.partial(sj.sample_counts, KEY, noise=NOISE, num_samples=200, batch_size=8)


class Normalized(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(1, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return threshold(self.norm(x) - 2.5)


def test_training_mode_behind_jit_is_refused_and_evaluation_mode_is_right():
    net, forward = Normalized(), jax.jit(lambda net, x: net(x))
    with refused():
        certify(lambda x: forward(net, x), column(2.6))
    net.eval()
    cert = certify(lambda x: forward(net, x), column(2.6))
    assert cert.prediction == 1 and 0 < cert.radius <= 0.1


def test_a_captured_array_is_refused_and_context_is_right():
    inputs, shifts = column(0, 0, 0, 0), column(1, 1, 1, -1)
    with refused():
        certify(lambda x: threshold(x + shifts), inputs, batch_size=4)
    with refused():
        certify(lambda x: threshold(x + jnp.repeat(shifts, len(x) // 4, 0)), inputs, batch_size=8)
    cert = certify(lambda x, shift: threshold(x + shift), inputs, context=shifts)
    assert cert.prediction.tolist() == [1, 1, 1, 0] and (cert.radius <= 1).all()


@pytest.mark.parametrize("cut", [False, True])
def test_one_odd_row_of_a_large_captured_array_is_found(cut):
    shifts = np.where(np.arange(64) == 37, 0.01, 0).astype(np.float32)[:, None]
    with refused():
        certify(
            lambda x: threshold(x + (shifts[: len(x)] if cut else shifts)), column(1), batch_size=64
        )


def centred(x):
    return threshold(x - x.mean(0))


def test_linen_in_training_mode_is_refused_even_with_one_row_in_a_batch():
    net = linen.BatchNorm(use_running_average=False)
    variables = net.init(KEY, column(0))
    with refused():
        certify(
            lambda x: threshold(net.apply(variables, x, mutable=True)[0]), column(1), batch_size=1
        )


def test_each_function_refuses_and_no_file_is_made(tmp_path):
    arguments = KEY, centred, column(1), NOISE
    quantile = functools.partial(sj.certify_quantile, radius=0.1)
    for function in sj.predict, sj.sample_counts, quantile:
        with refused():
            function(*arguments, num_samples=100)
    with refused():
        sj.certify_dataset(*arguments[:3], [1], NOISE, path=tmp_path / "run.tsv")
    assert not list(tmp_path.iterdir())


def scaled(x, power):
    """Independent rows or not, by the value of a weight."""
    return threshold(x - power * (x.mean(0) - x))


def test_a_traced_call_abstains_for_just_the_models_that_mix_rows():
    def run(power):
        return certify(functools.partial(scaled, power=power), column(3), num_samples=100)

    cert = jax.jit(jax.vmap(run))(jnp.array([0.0, 0.1]))
    assert cert.prediction.tolist() == [[1], [-1]] and cert.radius[0] > 0 and cert.radius[1] == 0
    assert cert.reason.tolist() == [[sj.Reason.CERTIFIED], [sj.Reason.BAD_MODEL]]


def test_it_runs_on_a_mesh_and_new_weights_compile_nothing(mesh):
    def run(power):
        model = jax.tree_util.Partial(scaled, power=np.float32(power))
        return count(model, column(0.3), mesh=mesh)

    assert_same(run(0), count(threshold, column(0.3)))
    with compilations() as lines, refused():
        run(0.1)
    assert not lines


def test_a_proved_model_is_traced_once():
    traces = []
    count(lambda x: traces.append(len(x)) or threshold(x), column(1))
    assert traces == [8]


def late(x):
    """Only around the last input, which no trial sees, does a row take the batch's maximum."""
    return threshold(jnp.where(x[:, 1:] > 50, x[:, :1].max(), x[:, :1]))


def consensus(x):
    return lax.cond((x[:, 1] > 50).all(), lambda: late(x), lambda: threshold(x))


def leaking(x):
    total = jax.new_ref(jnp.float32(-9))
    total[...] = jnp.maximum(total[...], x[:, 0].max())
    return threshold(jnp.where(x[:, 1:] > 50, total[...], x[:, :1]))


@jax.custom_batching.custom_vmap
def false_rule(x):
    return late(x)


false_rule.def_vmap(lambda size, _, x: (late(x[:, 0])[:, None], True))


def in_pairs(x):
    return late(x.reshape(2, -1, 2).reshape(x.shape))


@pytest.mark.slow
@pytest.mark.parametrize("model", [late, consensus, leaking, false_rule, in_pairs])
def test_what_no_trial_finds_gets_the_votes_of_each_row_alone(model):
    inputs = np.float32([[0.3, 0]] * 4 + [[-0.3, 100]])
    assert_same(count(model, inputs), count(threshold, inputs))


def test_a_model_of_one_batch_size_runs_on_copies():
    def fixed(x):
        return late(x.reshape(8, 2))

    inputs = np.float32([[0.3, 0]] * 4 + [[-0.3, 100]])
    with pytest.warns(UserWarning, match="each row runs as 8 copies"):
        assert_same(count(fixed, inputs), count(threshold, inputs))


def test_an_honest_model_that_is_not_proved_is_accepted():
    layers = np.random.default_rng(0).normal(size=(40, 16, 16)).astype(jnp.bfloat16) / 4

    def deep(x):
        start = (x + np.zeros(x.shape, np.float32)).astype(jnp.bfloat16)
        x, _ = lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), start, layers.astype(start.dtype))
        return jax.nn.one_hot(x[jnp.arange(len(x))].argmax(1), 16)

    assert count(deep, jnp.ones((2, 16))).sum() == 400


def test_inputs_that_the_noise_refuses_do_not_blind_the_trial():
    with refused():
        count(lambda x: threshold(jnp.maximum(x - 50, 0).cumsum(0)), column(*[np.nan] * 9, 100))


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 28))]
)
def test_no_planted_dependence_gets_a_false_certificate(seed):
    model, distances, size = planted(seed, jnp)
    keys, samples = phase_keys(input_keys(KEY, 8), Phase.ESTIMATE), np.arange(2000, dtype=np.uint32)
    drawn = np.stack(
        [jax.jit(keyed_noise, static_argnums=3)(GAUSSIAN, k, samples, (5,)) for k in keys]
    )
    scores = (INPUTS[:, None] + drawn) @ np.linalg.lstsq(INPUTS, distances)[0]

    def certify():  # At the default alpha, one of these 224 certificates may fail by chance.
        options = {"num_samples": 2000, "batch_size": size, "alpha": 1e-6}
        cert = sj.certify(KEY, model, INPUTS, GAUSSIAN, **options)
        np.testing.assert_array_equal(abs(cert.count - 1000), abs((scores > 0).sum(1) - 1000))
        return cert

    check_against_truth(certify, distances)


def test_a_proof_is_not_taken_over_by_a_model_whose_weight_has_another_shape():
    def masked(mask):
        return lambda x: x * mask

    x = jnp.tile(jnp.array([[1.0, 3.0]]), (8, 1))
    assert count(masked(jnp.ones((1, 2))), x)[:, 1].min() > 190
    with pytest.raises(ValueError, match="other rows"):
        count(masked(jnp.ones((8, 2)).at[1:, 1].set(0)), x)
