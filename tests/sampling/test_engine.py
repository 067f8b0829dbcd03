"""The noise depends on the key, the phase and the sample alone."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import smoothjax as sj
from smoothjax._backend.affine import split_affine
from smoothjax._backend.compilation import Compilation
from smoothjax._planning.asking import ask, make_batch
from smoothjax._planning.steps import make_job
from smoothjax._program.tracing import trace_model
from smoothjax._sampling.keys import Phase, input_keys, phase_keys, random_bits
from smoothjax._sampling.question import Counting, Question, Stretches
from smoothjax._sampling.tally import Tally, Votes
from smoothjax._voters.composite import Composite
from smoothjax._voters.direct import Proved
from tests.helpers import KEY, assert_same, column, threshold

NOISE = sj.Gaussian(0.5)
X = jax.random.normal(KEY, (7, 3)) / 2


def identity(x):
    return x


def plain_counts(words, num_samples):
    """One input at a time, with no loop to get wrong."""
    rows = []
    for x, key in zip(X, phase_keys(words, Phase.ESTIMATE), strict=True):
        noisy = x + NOISE.draw(random_bits(key, jnp.arange(num_samples), 3))
        rows.append(np.bincount(noisy.argmax(1), minlength=3))
    return np.array(rows)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [None, 1, 6, 64, 5000])
@pytest.mark.parametrize("share_noise", [False, True])
def test_counts_do_not_depend_on_the_batch_size(batch_size, share_noise):
    words = jnp.tile(jax.random.key_data(KEY), (7, 1)) if share_noise else input_keys(KEY, 7)
    votes = sj.sample_counts(
        KEY, identity, X, NOISE, num_samples=101, batch_size=batch_size, share_noise=share_noise
    )
    assert_same(votes, plain_counts(words, 101))


def test_batch_size_caps_the_rows_of_a_model_call():
    shapes = []
    sj.certify(KEY, lambda x: shapes.append(x.shape) or x, X, NOISE, num_samples=100, batch_size=10)
    assert set(shapes) == {(10, 3)}


def without_radius_0(radii):
    """The rule as the first release had it."""
    return jax.tree.map(lambda own: own[1:], sj.StopAtRadii(radii))


# The options, and the counts, samples and radii that release 0.1.0 gave for them.
RELEASED = [
    (
        {},
        [1934, 1217, 2499, 3001, 1015, 2119],
        [3001] * 6,
        [0.148756, 0, 0.440332, 1.416926, 0, 0.233532],
    ),
    (
        {"stop": sj.StopWithin(0.1)},
        [771, 47, 1523, 3001, 10, 1289],
        [1212, 108, 1816, 3001, 32, 1816],
        [0.101724, 0, 0.425559, 1.401596, 0, 0.215391],
    ),
    (
        {"stop": without_radius_0([0.25, 0.5]), "bound": "runner_up"},
        [1934, 13, 2499, 72, 10, 1289],
        [3001, 32, 3001, 72, 32, 1816],
        [0.275867, 0, 0.483189, 0.544651, 0, 0.212865],
    ),
    (
        {"stop": without_radius_0([0.25]), "share_noise": True},
        [154, 11, 93, 32, 11, 2129],
        [240, 32, 108, 32, 32, 3001],
        [0.048589, 0, 0.25348, 0.30887, 0, 0.235903],
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [7, 4096])
@pytest.mark.parametrize("options, count, used, radius", RELEASED)
def test_results_are_those_of_the_first_release(batch_size, options, count, used, radius, strict):
    """With 4,096 rows, one call spans selection and many looks."""
    x = np.float32([[10, 0, 0], [1, 0, -4], [0, 22, 6], [0, 0, 60], [4, 4, 4], [0, 8, -40]]) / 20
    sizes = {"num_samples": 3001, "num_selection_samples": 37, "batch_size": batch_size}
    cert = sj.certify(KEY, identity, x, NOISE, **sizes, **options)
    assert (cert.count.tolist(), cert.num_samples.tolist()) == (count, used)
    np.testing.assert_allclose(cert.radius, radius, rtol=0, atol=1e-5)


@dataclasses.dataclass(frozen=True)
class Signs(Tally):
    """For each output, how often it is positive."""

    def check(self, shape, rows):
        assert shape[0] == rows

    def totals_type(self, output):
        return jax.ShapeDtypeStruct(output.shape[1:], jnp.int32)

    def read(self, outputs, sound):
        return (outputs > 0) & sound

    def add(self, totals, owners, samples, ballots):
        return totals.at[owners].add(ballots.astype(jnp.int32), mode="drop")


@dataclasses.dataclass(frozen=True)
class Totals(Question):
    def answer(self, noise, shape, findings, faults):
        return findings.totals


def test_another_tally_needs_no_other_loop(mesh):
    question = Totals(Stretches.of(Phase.ESTIMATE, [101]), Signs())
    options = {"context": None, "batch_size": 8, "share_noise": False, "progress": False}
    found = ask(question, KEY, lambda x: x[:, :, None], X, NOISE, mesh=mesh, **options)
    keys = phase_keys(input_keys(KEY, 7), Phase.ESTIMATE)
    drawn = jax.vmap(lambda key: NOISE.draw(random_bits(key, jnp.arange(101), 3)))(keys)
    assert_same(found[..., 0], (X[:, None] + drawn > 0).sum(1))


@pytest.mark.slow
def test_memory_and_code_do_not_grow_with_the_samples():
    def compiled(n):
        return (
            jax.jit(lambda x: sj.certify(KEY, identity, x, NOISE, num_samples=n)).lower(X).compile()
        )

    small, large = compiled(10**4), compiled(2**31 - 1)
    assert (
        large.memory_analysis().temp_size_in_bytes
        <= 1.01 * small.memory_analysis().temp_size_in_bytes
    )
    assert large.as_text().count("\n") < 1.1 * small.as_text().count("\n")


@pytest.mark.optimised
def test_counts_go_past_the_integers_of_float32():
    n = 2**24 + 3
    votes = sj.sample_counts(
        KEY, lambda x: threshold(x).astype(jnp.bfloat16), column(99), NOISE, num_samples=n
    )
    assert votes.dtype == jnp.int32 and votes.tolist() == [[0, n]]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [sj.models.MLP, sj.models.BandNet])
def test_sharing_the_first_layer_keeps_the_votes(kind):
    model = kind(
        (8, 8, 1),
        4,
        hidden=(8,),
        mean=0.3,
        std=0.5,
        rngs=nnx.Rngs(0),
        **({"features": 16} if kind is sj.models.BandNet else {}),
    )
    x = jax.random.uniform(KEY, (5, 8, 8, 1))
    assert (
        split_affine(trace_model(model, x, 8), x, Compilation()).cut.output_types[0].shape[1] < 64
    )
    shared = sj.sample_counts(KEY, model, x, NOISE, num_samples=2000, share_noise=True)
    separate = sj.sample_counts(jnp.stack([KEY] * 5), model, x, NOISE, num_samples=2000)
    assert np.abs(shared - separate).max() <= 1 < shared.min(1).max()


HUGE = 1.5 * 2**24  # Floats near it are 2 apart.


def huge_bias(x):
    return threshold(jnp.abs(x[:, 1:] + HUGE) - HUGE - 1)


def huge_bias_that_cancels(x):
    return threshold(jnp.abs(((x + HUGE) - jnp.full(2, HUGE))[:, 1:]) - 1)


def huge_weights(x):
    hidden = jnp.abs(x @ jnp.array([[2.0**13, 2.0**13], [1, 0]]))
    return threshold(hidden[:, :1] - hidden[:, 1:] - 1)


@pytest.mark.parametrize("model", [huge_bias, huge_bias_that_cancels, huge_weights])
def test_sharing_the_first_layer_does_not_round_the_input(model):
    # Each model rounds the second feature to an even number, after the noise. To round it before
    # the noise would move these inputs to 0, which is four sigmas from where the class changes.
    x, noise = jnp.array([[3072, 0.99], [3072, 0.4]]), sj.Gaussian(0.25)
    shared = sj.sample_counts(KEY, model, x, noise, num_samples=500, share_noise=True)
    separate = sj.sample_counts(jnp.stack([KEY] * 2), model, x, noise, num_samples=500)
    assert separate[0].min() > 100
    assert_same(shared, separate)


def test_sharing_the_first_layer_keeps_a_small_lead_between_large_logits():
    # The noise moves both logits by thousands. They are near `HUGE`, so the second leads only where
    # the second feature is above 1. That is 0.1 from the input, and 1 from the input if rounded.
    def model(x):
        return x @ jnp.array([[2.0**17, 2.0**17], [0, 1]])

    x = jnp.array([[192, 0.9], [192, 0.9]])
    cert = sj.certify(KEY, model, x, sj.Gaussian(0.25), num_samples=2000, share_noise=True)
    assert cert.prediction.tolist() == [0, 0] and cert.radius.max() < 0.1


def test_a_first_layer_is_not_shared_for_noise_that_may_have_heavy_tails():
    @dataclasses.dataclass(frozen=True)
    class Cauchy(sj.Noise):
        scale: float
        norm = 1

        def draw(self, bits):
            return self.scale * jnp.tan(jnp.pi * ((bits[0] >> 8) * 2.0**-24 - 0.5))

        def radius(self, z):
            return 0 * z

    def shares_first_layer(noise):
        question = Counting(Stretches.of(Phase.ESTIMATE, [1000]), Votes())
        batch = make_batch(KEY, X, None, noise, share_noise=True)
        options = {"batch_size": 8, "share_noise": True, "mesh": None}
        return make_job(question, lambda x: x @ jnp.eye(3), batch, noise, **options).sharing.affine

    assert shares_first_layer(sj.Laplace(0.5))
    assert not shares_first_layer(Cauchy(0.5))


def quarter_sigma(samples):
    return 0.25 * jax.random.normal(jax.random.fold_in(KEY, samples[0]), (len(samples), 64))


def own_noise_and_verdict(model, x):
    split = split_affine(trace_model(model, x, 8), x, Compilation())
    own_noise = split.own_noise(quarter_sigma)
    return own_noise, split.is_faithful(x, quarter_sigma, own_noise)


def test_an_ordinary_first_layer_is_shared_even_with_dead_units():
    weights = jax.random.normal(KEY, (64, 8)) * jnp.array([0, 1e-9, 1, 1, 1, 1, 1, 1])
    x = jax.random.normal(KEY, (8, 64))
    own_noise, is_faithful = jax.jit(
        lambda: own_noise_and_verdict(lambda x: jnp.tanh(x @ weights + 0.1), x)
    )()
    assert is_faithful and own_noise[0] == 0
    # A Gaussian's variance, given all its other entries, is one over the precision's diagonal.
    live = np.asarray(weights, float)[:, 1:]
    expected = 0.25 / np.sqrt(np.diag(np.linalg.inv(live.T @ live)))
    np.testing.assert_allclose(own_noise[1:], expected, rtol=0.15)


def test_a_first_layer_is_not_shared_for_a_jump_that_no_trial_reaches():
    # Floats near the bias are half a sigma apart. The jump is far beyond any sample of a trial.
    def model(x):
        return jnp.where((x + HUGE / 16)[:, :1] - HUGE / 16 > 5, 1.0, 0.0)

    x = jnp.full((8, 64), 0.18)
    _, is_faithful = jax.jit(lambda: own_noise_and_verdict(model, x))()
    assert not is_faithful


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x * x,
        lambda x: 1 / x,
        lambda x: (2 * x) + jnp.sin(x),
        lambda x: x.astype(jnp.bfloat16) * 2,
    ],
)
def test_what_is_not_affine_is_not_split(model):
    assert split_affine(trace_model(model, X, 8), X, Compilation()) is None


SQUARE = jax.random.normal(KEY, (16, 16)) / 4


def convolve(x, layout):
    x, kernel = x[:, :, None, None], SQUARE[:, :, None, None]
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout)[..., 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        jax.vmap(lambda x: jnp.tanh(SQUARE @ x)),
        lambda x: jnp.tanh(x.T).T,
        lambda x: jnp.tanh(jax.lax.reshape(x, (16, 16), (1, 0))).T,
        lambda x: jnp.tanh(x.reshape(1, 16, 16)[0].T).T,
        lambda x: jnp.tanh(jnp.einsum("ij,bj->jb", SQUARE[:1], x)).T,
        lambda x: jnp.tanh(convolve(x, ("NCHW", "OIHW", "CNHW"))).T,
        lambda x: jnp.tanh(convolve(x, ("NCHW", "OIHW", "NCHW"))),
    ],
)
def test_sharing_takes_no_other_axis_of_the_same_length_for_the_batch(model):
    x = jax.random.normal(jax.random.key(1), (5, 16))
    count = functools.partial(sj.sample_counts, num_samples=200, batch_size=16)
    shared = count(KEY, model, x, NOISE, share_noise=True)
    assert np.abs(shared - count(jnp.stack([KEY] * 5), model, x, NOISE)).max() <= 1


@dataclasses.dataclass(frozen=True)
class InHalves(Proved):
    """Casts each batch in two parts, with nonsense in the rows that are not wanted."""

    def run(self, booth, work, tickets):
        outputs, _ = self.evaluate(booth, work.state, tickets, only_votes=True)
        ballots = work.ballots
        for half in (0, 1):
            wanted = tickets.wanted & (tickets.positions % 2 == half)
            part = jnp.where(wanted[:, None], outputs, 0)
            ballots = booth.cast(ballots, tickets._replace(wanted=wanted), part)
        return work._replace(ballots=ballots)


class Halved(Composite):
    def __call__(self, x):
        return x

    def _parts(self):
        return [identity]

    def _voter(self, parts):
        return InHalves(parts[0].program)


def test_another_voter_needs_no_other_loop():
    """One call spans the selection and the estimation, so most of its rows run ahead."""
    found, plain = (
        sj.certify(KEY, model, X[:1], NOISE, num_samples=1000) for model in (Halved(), identity)
    )
    assert_same(found, plain)
