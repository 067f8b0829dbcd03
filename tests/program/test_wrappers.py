"""However a model is wrapped, its current weights vote, and the caller's objects stay whole."""

import functools
import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.tree_util import Partial

import smoothjax as sj
from smoothjax._sampling.keys import Phase, input_keys, phase_keys, random_bits
from tests.helpers import KEY, assert_same, compilations

NOISE, SAMPLES = sj.Gaussian(0.5), 60
X = np.float32([[0.4, 0, -0.2], [0, 0.3, 0.1]])


def votes(model):
    return sj.sample_counts(KEY, model, X, NOISE, num_samples=SAMPLES, batch_size=16)


@functools.cache
def noisy_copies():
    keys = phase_keys(input_keys(KEY, len(X)), Phase.ESTIMATE)
    drawn = [NOISE.draw(random_bits(key, jnp.arange(SAMPLES), 3)) for key in keys]
    return X[:, None] + np.float64(drawn)


def plain_votes(w):
    return np.array([np.bincount((rows @ w).argmax(1), minlength=3) for rows in noisy_copies()])


# Each kind returns a linear model of a batch, and a function that changes its weights.


def in_a_dict():
    box = {}
    return (lambda x: x @ box["w"]), lambda w: box.update(w=jnp.asarray(w))


def in_numpy():
    array = np.zeros((3, 3), np.float32)
    return functools.partial(lambda w, x: x @ w, array), functools.partial(np.copyto, array)


def in_a_ref():
    ref = jax.new_ref(jnp.zeros((3, 3)))
    return (lambda x: x @ ref[...]), lambda w: ref.__setitem__(..., jnp.asarray(w))


def in_nnx(wrap=lambda layer: layer):
    layer = nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(0))
    return wrap(layer), lambda w: layer.kernel.__setitem__(..., jnp.asarray(w))


def in_linen():
    net, params = linen.Dense(3, use_bias=False), {}
    return Partial(net.apply, {"params": params}), lambda w: params.update(kernel=jnp.asarray(w))


def in_equinox():
    box = [eqx.nn.Linear(3, 3, use_bias=False, key=KEY)]

    def change(w):
        box[0] = eqx.tree_at(lambda layer: layer.weight, box[0], jnp.asarray(w.T))

    return (lambda x: jax.vmap(box[0])(x)), change


def scanned(model):
    def body(_, x):
        return None, model(x)

    return lambda x: jax.lax.scan(body, None, x[None])[1][0]


def looped(model):
    def body(_, both):
        return both[0], model(both[0])

    return lambda x: jax.lax.fori_loop(0, jnp.int32(1), body, (x, x))[1]


def as_method(model):
    class Holder:
        def forward(self, x):
            return self.model(x)

    holder = Holder()
    holder.model = model
    return holder.forward


KINDS = [in_a_dict, in_numpy, in_a_ref, in_nnx, in_linen, in_equinox]
WRAPPERS = [
    lambda model: jax.jit(lambda x: model(x)),
    lambda model: jax.jit(lambda x: model(x), inline=True),
    lambda model: jax.checkpoint(lambda x: model(x)),
    lambda model: jax.vmap(lambda row: model(row[None])[0]),
    lambda model: functools.partial(jax.lax.cond, True, lambda x: model(x), jnp.negative),
    lambda model: Partial(lambda gain, x: gain * model(x), jnp.float32(2)),
    lambda model: eqx.filter_jit(lambda x: model(x)),
    scanned,
    looped,
    as_method,
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_wrappers_vote_as_a_plain_loop_does(seed):
    rng = np.random.default_rng(seed)
    model, change = KINDS[seed % len(KINDS)]()
    for number in [seed % len(WRAPPERS), *rng.integers(len(WRAPPERS), size=rng.integers(3))]:
        model = WRAPPERS[number](model)
    for turn, w in enumerate(rng.standard_normal((3, 3, 3), np.float32)):
        change(w)
        with compilations() as compiled:
            assert_same(votes(model), plain_votes(w))
        assert not (turn and compiled)


class Jitted(nnx.Module):
    def __init__(self):
        self.layer = nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(0))

    @nnx.jit
    def __call__(self, x):
        return self.layer(x)


ZOO = types.ModuleType("zoo")


def contents(net):
    nodes = [node for _, node in nnx.iter_graph(net) if isinstance(node, nnx.Module)]
    return [{name: id(value) for name, value in vars(node).items()} for node in nodes]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: net,
        lambda net: lambda x: net(x),
        lambda net: functools.partial(nnx.jit(lambda net, x: net(x)), net),
        as_method,
        lambda _: lambda x: ZOO.net(x),
    ],
)
def test_a_module_behind_nnx_jit_is_certified_attacked_and_left_whole(wrap):
    ZOO.net = net = Jitted()
    model, before, kernel = wrap(net), contents(net), net.layer.kernel[...]
    assert_same(votes(model), plain_votes(np.asarray(kernel)))
    assert np.any(sj.boundary_shift(KEY, model, X, (X @ kernel).argmax(1), NOISE) != X)
    assert contents(net) == before
    assert_same(net(X), X @ kernel)


def test_a_module_that_the_model_imports_is_left_whole(monkeypatch):
    def model(x):
        from zoo import net

        return net(x)

    monkeypatch.setitem(sys.modules, "zoo", ZOO)
    ZOO.net = Jitted()
    assert_same(votes(model), plain_votes(np.asarray(ZOO.net.layer.kernel[...])))


def test_a_module_in_training_mode_behind_nnx_jit_is_evaluated():
    norm, forward = nnx.BatchNorm(3, rngs=nnx.Rngs(0)), nnx.jit(lambda net, x: net(x))
    assert_same(votes(lambda x: forward(norm, x)), plain_votes(np.eye(3)))
    assert not norm.use_running_average and not norm.mean[...].any()


def test_a_layer_without_weights_behind_nnx_jit_can_still_be_changed():
    net = nnx.Sequential(nnx.Dropout(0.5, deterministic=True), Jitted().layer)
    forward = nnx.jit(lambda net, x: net(x))
    before = contents(net)
    votes(lambda x: forward(net, x))
    assert contents(net) == before
    net.train()
    assert not net.layers[0].deterministic


def test_a_module_is_left_whole_when_the_model_fails():
    net = Jitted()
    before = contents(net)
    with pytest.raises(TypeError, match="cannot trace"):
        votes(lambda x: np.asarray(net(x)))
    with pytest.raises(TypeError, match="pass the NNX module itself"):  # Flax cannot run this.
        votes(jax.jit(lambda x: net(x)))
    assert contents(net) == before


def test_a_reference_that_the_model_writes_to_is_left_as_it_was():
    calls = jax.new_ref(jnp.zeros(()))

    def model(x):
        calls[...] += 1
        return x * calls[...]

    assert_same(votes(model), plain_votes(np.eye(3)))
    assert calls[...] == 0


def test_the_bridge_from_linen_is_certified_and_trained():
    model = nnx.bridge.ToNNX(linen.Dense(3, use_bias=False), rngs=nnx.Rngs(0)).lazy_init(X)
    before = jax.tree.map(jnp.copy, nnx.state(model, nnx.Param, nnx.RngCount))
    trained = sj.fit(KEY, model, X, [0, 1], NOISE, epochs=2, progress=False)
    for net in (model, trained):
        assert_same(votes(net), plain_votes(np.asarray(net.kernel[...])))
    assert np.any(trained.kernel[...] != model.kernel[...])
    assert_same(nnx.state(model, nnx.Param, nnx.RngCount), before)


@pytest.mark.parametrize(
    "layer", [linen.BatchNorm(use_running_average=False), linen.Dropout(0.5, deterministic=False)]
)
def test_linen_in_training_mode_is_named(layer):
    with pytest.raises(TypeError, match="`train=False`"):
        votes(Partial(layer.apply, layer.init(KEY, X)))


def test_equinox_without_vmap_is_named():
    with pytest.raises(TypeError, match=r"`jax.vmap\(model\)`"):
        votes(eqx.nn.MLP(3, 3, 4, 1, key=KEY))
