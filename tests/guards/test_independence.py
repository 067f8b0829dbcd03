"""What is proved to treat each row alone and alike, and what is not."""

import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import smoothjax as sj
from smoothjax._guards.independence import is_independent
from smoothjax._program.tracing import trace_model
from tests.helpers import KEY


def is_proved(model, shape, context=None, rows=4):
    inputs = jax.ShapeDtypeStruct((1, *shape), jnp.float32)

    def flat(*arguments):
        return jnp.pad(model(*arguments).reshape(rows, -1), ((0, 0), (0, 1)))

    return is_independent(trace_model(flat, inputs, rows, context))


def blank(build):
    """A model whose weights are zeros, which costs no compilation."""
    shapes = nnx.eval_shape(build)
    shapes.eval()
    graph, state = nnx.split(shapes)
    return nnx.merge(graph, jax.tree.map(zeros_like, state))


def zeros_like(x):
    if not isinstance(x, jax.ShapeDtypeStruct):
        return x
    return KEY if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else np.zeros(x.shape, x.dtype)


class UNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        top = linen.silu(linen.GroupNorm(2)(linen.Conv(4, (3, 3))(x)))
        low = linen.BatchNorm(True)(linen.Conv(4, (3, 3), padding="CIRCULAR")(top))
        low = linen.avg_pool(linen.max_pool(low, (2, 2), (2, 2)), (2, 2), padding="SAME")
        ups = [jax.image.resize(low, top.shape, how) for how in ("nearest", "bilinear", "cubic")]
        return jnp.concatenate([top, *ups, linen.ConvTranspose(4, (2, 2), (2, 2))(low)], -1)


class Transformer(linen.Module):
    @linen.compact
    def __call__(self, x, tokens):
        x = x + linen.Embed(5, 4)(tokens) + self.param("places", linen.zeros_init(), (1, 4, 4))
        keep = tokens > 0
        mask = linen.combine_masks(
            linen.make_attention_mask(keep, keep), linen.make_causal_mask(tokens)
        )
        x = x + linen.MultiHeadAttention(2)(linen.LayerNorm()(x), mask=mask)
        heads = x.reshape(len(x), 4, 2, 2)
        x = jax.nn.dot_product_attention(heads, heads, heads, mask=mask > 0).reshape(x.shape)
        x = linen.RNN(linen.GRUCell(4))(linen.gelu(linen.RMSNorm()(x)))
        start = jnp.tile(self.param("start", linen.zeros_init(), (1, 1, 4)), (len(x), 1, 1))
        return jnp.take_along_axis(jnp.hstack([start, x]), keep.sum(1)[:, None, None], 1)


def applied(net, *arguments):
    variables = jax.tree.map(zeros_like, jax.eval_shape(net.init, KEY, *arguments))
    return functools.partial(net.apply, variables)


@pytest.mark.parametrize(
    "build",
    [
        *(
            functools.partial(getattr(sj.models, name), (16, 16, 3), 10)
            for name in ("MLP", "LeNet", "ConvNet", "BandNet")
        ),
        functools.partial(sj.models.ResNet, 8, 10, dtype=jnp.bfloat16),
        functools.partial(sj.models.ResNet, 18, 10),
    ],
)
def test_the_bundled_models_are_proved(build):
    assert is_proved(blank(lambda: build(rngs=nnx.Rngs(0))), (16, 16, 3))


def test_linen_models_are_proved():
    assert is_proved(applied(UNet(), np.zeros((1, 4, 4, 3))), (4, 4, 3))
    tokens = np.zeros((1, 4), np.int32)
    model = applied(Transformer(), np.zeros((1, 4, 4)), tokens)
    assert is_proved(model, (4, 4), tokens)


@pytest.mark.parametrize(
    "over_rows",
    [
        jax.vmap,
        lambda f: lambda x: lax.map(f, x),
        lambda f: lambda x: lax.map(f, x, batch_size=2),
    ],
)
def test_equinox_models_are_proved(over_rows):
    def build():
        layers = [eqx.nn.Conv2d(3, 4, 3, key=KEY), eqx.nn.GroupNorm(2, 4), eqx.nn.MaxPool2d(2)]
        return [*layers, jnp.ravel, eqx.nn.MLP(4, 3, 4, 1, key=KEY)]

    layers = jax.tree.map(zeros_like, eqx.filter_eval_shape(build))
    model = over_rows(lambda x: functools.reduce(lambda x, layer: layer(x), layers, x))
    assert is_proved(model, (3, 4, 4))


def told(x):
    jax.debug.callback(print, x.mean())
    jax.debug.print("{}", x.mean())
    return x


def leaked(x):
    total = jax.new_ref(jnp.zeros(4))
    total[...] += x.sum(0)
    return x + total[...]


def behind_callback(function, width=2, dtype=np.float32):
    def model(x, *context):
        def call(*arrays):
            return np.asarray(function(*map(np.array, arrays)), dtype)

        shape = jax.ShapeDtypeStruct((len(x), width), dtype)
        return jax.pure_callback(call, shape, x, *context, vmap_method="sequential")

    return model


SQUARE, CUBE = np.ones((4, 4), np.float32), np.ones((3, 4, 4), np.float32)
VERDICTS = {
    True: [
        told,
        lambda x: x + SQUARE[0],
        lambda x: lax.fori_loop(0, 3, lambda i, x: x @ jnp.asarray(CUBE)[i], x),
        lambda x: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * 2), (0, x))[1],
        lambda x: sum(jnp.split(jnp.concatenate([x, x[:, ::-1]]) @ SQUARE, 2)),
        lambda x: x.reshape(2, 2, 4).transpose(2, 1, 0).T,
    ],
    False: [
        lambda x: x + SQUARE,
        lambda x: x + jnp.arange(4.0)[:, None],
        lambda x: x * jax.random.bernoulli(KEY, 0.5, x.shape),
        leaked,
        behind_callback(lambda x: x, 4),
        lambda x: x + jax.pure_callback(np.random.rand, jax.ShapeDtypeStruct((), jnp.float32)),
        lambda x: x - x.mean(0),
        lambda x: x.reshape(2, 2, 4).transpose(1, 0, 2),
        lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x),
        lambda x: lax.while_loop(lambda x: x.max() < 9, jnp.exp, x),
        lambda x: lax.scan(lambda last, row: (row, last), jnp.zeros(4), x)[1],
        lambda x: lax.fori_loop(0, 3, lambda _, c: (c[1], c[2], c[2].T), (x, x, x))[0],
    ],
}


@pytest.mark.parametrize(("expected", "model"), [(v, m) for v in VERDICTS for m in VERDICTS[v]])
def test_verdicts(expected, model):
    assert is_proved(model, (4,)) is expected


def random_operation(rng, shape, number=None):
    """An operation on whole numbers, which are not rounded. A numbered one crosses the rows."""
    rank = len(shape)
    axis, other = (int(a) for a in rng.integers(rank, size=2))
    axis = axis if number is None else 0
    size, order = shape[axis], tuple(int(a) for a in rng.permutation(rank))
    table = rng.integers(1, 4, (size, size)).astype(np.float32)
    partly = rng.integers(9, size=[n if rng.random() < 0.5 else 1 for n in shape])
    picks, start = rng.integers(size, size=size), int(rng.integers(min(1, size - 1), size))
    factors = rng.permutation([2] * (math.prod(shape).bit_length() - 1))
    parts = np.split(factors, np.sort(rng.integers(len(factors) + 1, size=rng.integers(1, 4))))
    window = tuple(2 if a == axis else 1 for a in range(rank))
    shift = [(1, -1, 0) if a == axis else (0, 0, 0) for a in range(rank)]
    at = (slice(None),) * axis

    def indices(x):
        return x.astype(int) % size

    def in_front(f):
        return lambda x: jnp.moveaxis(f(jnp.moveaxis(x, axis, 0)), 0, axis)

    def convolve(x):
        kernel = np.ones((1, 1, 3), np.float32)
        return lax.conv(x.reshape(size, 1, -1), kernel, (1,), "SAME").reshape(x.shape)

    def count(x):
        return x.ravel().at[x.ravel().astype(int) % x.size].add(1).reshape(x.shape)

    def product(x):
        paired = [a for a in order[:-1] if a != axis]
        return lax.dot_general(x, x % 3, (([axis], [axis]), (paired, paired)))[None]

    operations = [
        lambda x: x.transpose(order),
        lambda x: x.reshape([int(part.prod()) for part in parts]),
        lambda x: lax.reshape(x, shape, order),
        lambda x: x + partly.astype(np.float32),
        lambda x: x + lax.broadcasted_iota(x.dtype, shape, axis),
        lambda x: x + x.sum(axis, keepdims=True),
        lambda x: x + x.swapaxes(axis, other).reshape(shape),
        lambda x: x.argmax(axis)[None].astype(x.dtype),
        lambda x: jnp.tensordot(x, table, (axis, 0)),
        lambda x: jnp.tensordot(table, x, (0, axis)),
        lambda x: jnp.cumsum(x, axis),
        lambda x: jnp.sort(x, axis),
        lambda x: lax.top_k(x, shape[-1])[0],
        lambda x: jnp.flip(x, axis),
        lambda x: jnp.roll(x, start, axis),
        lambda x: jnp.stack([x, 2 * x], axis),
        lambda x: jnp.unstack(x[None], axis=axis + 1)[start],
        lambda x: jnp.concatenate([x, 2 * x], axis),
        lambda x: jnp.split(jnp.repeat(x, 2, axis), 2, axis)[start % 2],
        lambda x: lax.slice_in_dim(jnp.tile(x, window), start, start + size, axis=axis),
        lambda x: lax.slice_in_dim(jnp.tile(x, window), 0, None, 2, axis),
        lambda x: lax.dynamic_slice_in_dim(jnp.tile(x, window), start, size, axis),
        lambda x: lax.dynamic_update_index_in_dim(x, x.max(axis), start, axis),
        lambda x: lax.pad(x, 1.0, shift),
        lambda x: lax.reduce_window(x, 0.0, lax.add, window, (1,) * rank, "SAME"),
        lambda x: jnp.take(x, picks, axis),
        lambda x: jnp.take_along_axis(x, indices(2 * x + 1), axis),
        lambda x: jnp.asarray(table[0])[indices(x)],
        lambda x: x.at[(*at, picks)].add(x),
        lambda x: x.at[(*at, slice(start, None))].multiply(2),
        in_front(jax.vmap(count)),
        in_front(convolve),
        in_front(lambda x: lax.map(lambda part: part + part.sum(), x)),
        in_front(lambda x: lax.scan(lambda c, part: (c + part, c + part), 0 * x[0], x)[1]),
        lambda x: lax.fori_loop(0, 3, lambda _, c: (c[1], jnp.flip(c[1], axis)), (x, x))[0],
        lambda x: lax.cond(start > 1, lambda: jnp.cumsum(x, axis), lambda: jnp.flip(x, other)),
        product,
    ]
    return operations[(rng.integers(2**16) if number is None else number) % len(operations)]


def random_models(seed, rows):
    """Random operations in a row, with each way of reading the rows off their result."""
    rng, operations = np.random.default_rng(seed), []
    shape = first = (rows, *(int(n) for n in rng.choice([1, 2, 4], 2)))
    for number in [seed] if seed < 40 else [None] * rng.integers(1, 4):
        operation = random_operation(rng, shape, number)
        result = jax.eval_shape(operation, jax.ShapeDtypeStruct(shape, jnp.float32))
        operations, shape = [*operations, operation], result.shape

    @jax.jit
    def chain(x):
        return functools.reduce(lambda x, operation: operation(x) % 101, operations, x)

    def model(stride, x):
        return chain(x).reshape(-1, rows, stride).swapaxes(0, 1).reshape(rows, -1)

    strides = [2**n for n in range((math.prod(shape) // rows).bit_length())]
    return first, [functools.partial(model, stride) for stride in strides]


def count_proofs(seeds, rows=4):
    """Compares each row of a proved model with a batch that holds only copies of that row."""
    proved = 0
    for seed in seeds:
        shape, models = random_models(seed, rows)
        for model in (m for m in models if is_proved(m, shape[1:], rows=rows)):
            x, run = np.random.default_rng(0).integers(101, size=shape), jax.jit(model)
            x = x.astype(np.float32)
            alone = [np.asarray(run(np.broadcast_to(row, shape)))[0] for row in x]
            np.testing.assert_array_equal(run(x), alone, err_msg=f"seed {seed}")
            proved += 1
    return proved


@pytest.mark.slow
def test_whatever_is_proved_is_independent():
    assert 40 < count_proofs(range(150)) < 110
