"""What the table of primitives does not list takes the safe path in every analysis."""

import ast
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir

import smoothjax as sj
from smoothjax._backend.affine import split_affine
from smoothjax._backend.batching import entries_per_row
from smoothjax._backend.compilation import Compilation
from smoothjax._guards.independence import is_independent
from smoothjax._guards.nans import weights_are_sound
from smoothjax._passes.cpu.extremes import keep_nan
from smoothjax._passes.cpu.onednn import suits_onednn
from smoothjax._passes.folding import fold
from smoothjax._program import primitives
from smoothjax._program.interpreter import run_program
from smoothjax._program.primitives import Kind
from smoothjax._program.tracing import trace_model
from tests.helpers import KEY, ROOT, column

X, IMAGES = np.ones((4, 2), np.float32), np.ones((4, 3, 3, 2), np.float32)
W, KERNEL = np.float32([[1, 2], [3, 4]]), np.ones((1, 1, 2, 2), np.float32)


def unknown(function, name="novel"):
    """A new primitive that computes the function, whose result is like its first operand."""
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda x, *_, **__: x)
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    return primitive.bind


def trace(model, x=X):
    return trace_model(model, x, len(x))


def is_sound(model):
    return bool(jax.jit(weights_are_sound)(trace(model)))


def fused_relu(x):
    """Turns a NaN into 0, as cuDNN's and oneDNN's do."""
    return jnp.where(x > 0, x, 0)


def dense(x, w):
    return fused_relu(x @ w)


def convolve(x, kernel=KERNEL, **options):
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout, **options)


SAME, DENSE = unknown(lambda x: x), unknown(dense)


@pytest.mark.parametrize(
    "hide",
    [
        SAME,
        unknown(lambda x: x, name="neg"),
        lambda x: jax.lax.map(SAME, x[None])[0],
        lambda x: x + SAME(W)[0],
        lambda x: jax.lax.reduce(x[..., None], 0.0, lambda a, b: SAME(a + b), (2,)),
        lambda x: x + jax.random.normal(jax.random.key(0, impl="rbg"), (2,)),
    ],
)
def test_it_is_not_proved_plain_or_precise(hide):
    program = trace(lambda x: hide(x) @ W)
    assert not (is_independent(program) or program.is_plain or program.is_precise)


def test_every_listed_primitive_is_in_this_release():
    assert primitives.MISSING == []


def test_a_renamed_primitive_becomes_unknown(monkeypatch):
    for space in jax.lax, jax.extend.core.primitives:
        monkeypatch.delattr(space, "tanh_p", raising=False)
    table, missing = primitives._build_table()
    monkeypatch.setattr(primitives, "_TABLE", table)
    assert missing == ["tanh"]
    assert is_independent(trace(jnp.sin)) and not is_independent(trace(jnp.tanh))


def test_what_jax_keeps_private_is_recognised():
    def model(x):
        jax.debug.print("{}", x)
        jax.debug.callback(print, x)
        shift = jax.random.normal(jax.random.wrap_key_data(jax.random.key_data(KEY)), (2,))
        x = jax.lax.platform_dependent(x + shift, cpu=jnp.log2, default=jnp.sin)
        return x @ jnp.linalg.inv(W)

    program = trace(model)
    assert is_independent(program) and program.is_plain and program.is_precise
    assert program.has_callbacks and not program.calls_out
    for callback in jax.pure_callback, jax.experimental.io_callback:
        assert trace(lambda x, f=callback: jax.lax.map(lambda x: f(np.sin, x, x), x)).calls_out


def exported(function, *arguments):
    return jax.export.export(jax.jit(function))(*arguments).call


def sharded(function):
    mesh, whole = jax.sharding.Mesh(jax.devices()[:1], "a"), jax.P()
    return jax.shard_map(function, mesh=mesh, in_specs=whole, out_specs=whole)


def with_state(w):
    def model(x):
        kept = jax.new_ref(jnp.zeros((2, 2)))
        kept[...] += w
        return dense(x, kept[...])

    return model


def large(w):
    return np.pad(w, (0, 20))


@pytest.mark.parametrize(
    "build",
    [
        lambda w: lambda x: DENSE(x, w),
        lambda w: lambda x: dense(x, SAME(w)),
        lambda w: lambda x: dense(x, jax.pure_callback(np.array, W, w)),
        lambda w: lambda x: exported(dense, X, W)(x, w),
        lambda w: exported(lambda x: dense(x, w), X),
        lambda w: exported(lambda x: dense(x, jnp.asarray(large(w))[:2, :2]), X),
        lambda w: exported(lambda x: dense(x, w.astype(jnp.bfloat16)), X),
        lambda w: sharded(jax.jit(lambda x: dense(x, w))),
        lambda w: lambda x: fused_relu(jnp.where(x > 9, x, w[0])),
        lambda w: lambda x: fused_relu(jnp.maximum(x, w[0])),
        lambda w: lambda x: fused_relu(x * float(w[0, 0])),
        lambda w: lambda x: fused_relu(jax.lax.scan(lambda h, r: (h + r, h), w[0], x)[1]),
        lambda w: lambda x: fused_relu(x + jax.lax.cond(x[0, 0] > 0, lambda: w[0], lambda: W[0])),
        with_state,
    ],
)
def test_a_nan_weight_is_found_wherever_it_meets_the_rows(build):
    assert is_sound(build(W))
    assert not is_sound(build(np.float32([[np.nan, 2], [3, 4]])))


def test_an_infinity_that_an_unknown_step_may_multiply_by_is_found():
    assert not is_sound(lambda x: DENSE(x, np.float32([[np.inf, 2], [3, 4]])))


def test_a_nan_that_the_code_only_selects_is_no_flaw():
    def marked(x):
        return jnp.pad(jnp.where(x > 0, x, jnp.nan), ((0, 0), (0, 1)), constant_values=jnp.nan)

    assert is_sound(marked) and is_sound(exported(marked, X))


def test_the_nans_in_the_code_of_jax_are_no_flaw():
    def model(x):
        picked = jnp.take(jnp.asarray(W, jnp.bfloat16), x.astype(int)), jnp.linalg.solve(W, x.T).T
        sizes = jnp.median(x, 1), jnp.nanmax(x, 1), jnp.var(x, 1), jnp.nanstd(x, 1)
        curves = jnp.nan_to_num(x), jax.scipy.special.ndtri(x), jnp.interp(x, W[0], W[1]), x % W[0]
        return jnp.column_stack([*picked, *sizes, *curves])

    assert is_sound(model)


def test_nan_weights_behind_an_exported_call_abstain():
    bad, rows = jnp.full((1, 2), jnp.nan), jax.export.symbolic_shape("rows")
    call = exported(lambda x: W[0] + dense(x, bad), jax.ShapeDtypeStruct((*rows, 1), "f"))
    with pytest.warns(UserWarning, match="NaN"):
        cert = sj.certify(KEY, call, column(1), sj.Gaussian(0.5), num_samples=200)
    assert cert.prediction == sj.ABSTAIN


def test_what_it_may_have_written_varies():
    write = Primitive("write")
    write.multiple_results = True
    swap = jax.make_jaxpr(lambda x: jax.ref.swap(jax.new_ref(x), ..., x))(X).eqns[-1].primitive
    write.def_effectful_abstract_eval(lambda *avals, **p: ([], swap.abstract_eval(*avals, **p)[1]))

    def model(x, writes):
        if writes:
            write.bind(kept, x, tree=jax.tree.structure(()))
        return 2 * kept[...]

    kept = jax.new_ref(jnp.zeros((4, 2)))
    for writes in False, True:
        program = trace(functools.partial(model, writes=writes))
        assert (program.body.results[0] in program.varying()) == writes == program.has_state


def cut(model):
    split = split_affine(trace(model), X, Compilation())
    return split and split.cut.kind


def test_only_plain_products_are_split():
    assert cut(lambda x: jnp.tanh(jnp.dot(x, W, precision="highest"))) is Kind.DOT
    assert cut(lambda x: SAME(x @ W) + 1) is Kind.DOT
    assert cut(lambda x: SAME(x) @ W) is None
    assert cut(lambda x: x @ SAME(W)) is None
    assert cut(lambda x: x + jax.pure_callback(np.ones_like, X, X)) is None
    assert cut(lambda x: jnp.dot(x, W, precision="BF16_BF16_F32")) is None
    with jax.default_matmul_precision("BF16_BF16_F32"):
        assert cut(lambda x: x @ W) is None


@pytest.mark.parametrize(
    ("layers", "on_onednn", "folded"),
    [
        (lambda x: convolve(x) * 2.0, True, True),
        (lambda x: SAME(convolve(x)) * 2.0, False, False),
        (lambda x: convolve(x, SAME(KERNEL)) * 2.0, False, True),
        (lambda x: convolve(x, precision="BF16_BF16_F32") * 2.0, False, False),
        (
            lambda x: jnp.dot(convolve(x), W, precision=jax.lax.DotAlgorithmPreset.F16_F16_F32),
            False,
            False,
        ),
    ],
)
def test_only_plain_convolutions_go_to_onednn_or_are_folded(layers, on_onednn, folded):
    program = trace(lambda x: layers(x).sum((1, 2)), IMAGES)
    assert suits_onednn(program) == on_onednn
    assert (fold(program).body != program.body) == folded


def test_a_nan_that_it_may_drop_is_put_back():
    program, x = trace(unknown(fused_relu)), np.float32([[np.nan, 1]] * 4)
    assert not np.isnan(jax.jit(run_program)(program, x)).any()
    mended = jax.jit(Compilation((keep_nan,)).run)
    assert np.isnan(mended(program, x)[:, 0]).all() and (mended(program, X) == X).all()


@pytest.mark.parametrize(
    "build",
    [
        lambda: exported(lambda x: dense(x, W), X),
        lambda: sharded(lambda x: jax.nn.relu(x @ W)),
        lambda: with_state(W),
        lambda: lambda x: x + jax.random.normal(jax.random.key(0, impl="rbg"), (2,)),
    ],
)
def test_the_unlisted_primitives_of_jax_reuse_their_compiled_code(build):
    model = build()
    assert trace(model).body == trace(model).body


def test_its_compiled_code_is_reused_only_if_its_parameters_cannot_change():
    scale = unknown(lambda x, by: x * (by() if callable(by) else by))
    box, run = [1.0], jax.jit(run_program)
    bodies = [trace(functools.partial(scale, by=by)).body for by in (2.0, 2.0, 3.0)]
    assert bodies[0] == bodies[1] != bodies[2]
    model = functools.partial(scale, by=lambda: box[0])
    for box[0] in 1.0, 2.0:
        assert (run(trace(model), X) == box[0]).all()


@pytest.mark.parametrize("setting", ["jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3"])
def test_the_coming_wrappers_are_seen_through(setting, request):
    if setting not in jax.config.values:
        pytest.skip("this release of JAX lacks the setting")

    def network(kernel, w):
        same = jax.custom_vjp(lambda x: x)
        same.defvjp(lambda x: (x, None), lambda _, g: (g,))
        block = jax.checkpoint(jax.jit(lambda x: jax.nn.relu(same(convolve(x, kernel) * 2.0))))
        return trace(lambda x: jax.nn.relu(block(x).sum((1, 2)) @ w), IMAGES)

    usual = network(KERNEL, W)
    request.addfinalizer(functools.partial(jax.config.update, setting, jax.config.values[setting]))
    jax.config.update(setting, True)
    program, spoiled = network(KERNEL, W), network(np.nan * KERNEL, -W)
    assert program.body == spoiled.body  # So new weights compile nothing.
    assert is_independent(program) and suits_onednn(program) and fold(program).body != program.body
    assert split_affine(program, IMAGES, Compilation()).cut.kind is Kind.CONVOLUTION
    assert entries_per_row(program) == entries_per_row(usual)
    sound, run = jax.jit(weights_are_sound), jax.jit(Compilation((keep_nan,)).run)
    assert sound(program) and not sound(spoiled)
    assert (run(program, IMAGES) == 36 * W.sum(0)).all() and np.isnan(run(spoiled, IMAGES)).all()


def test_no_other_package_knows_the_primitives():
    names = {
        "dot_general",
        "conv_general_dilated",
        "reduce_sum",
        "pure_callback",
        "custom_jvp_call",
    }
    for path in (ROOT / "smoothjax").rglob("*.py"):
        # `_derivatives` defines a primitive of its own, and reads none of JAX's.
        if path.parent.name == "_program" or path.name == "_derivatives.py":
            continue
        text = path.read_text()
        assert "jax.extend" not in text and "import extend" not in text, path
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Attribute):
                assert node.attr not in ("primitive", "equation", "eqns"), (path, node.lineno)
                assert not node.attr.endswith("_p"), (path, node.lineno)
                assert ast.unparse(node) != "step.params", (path, node.lineno)
            if isinstance(node, ast.Constant):
                assert node.value not in names, (path, node.lineno)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("dense<", "elements<"),
        ("stablehlo.constant", "stablehlo.literal"),
        ("0x7FC00000", "nan"),
        ("tensor<", "array<"),
        ("f32>", "float32>"),
        ("func.func", "function"),
    ],
)
def test_exported_code_that_is_written_otherwise_is_refused(monkeypatch, old, new):
    model = exported(lambda x: dense(x, np.float32([[np.nan, 2], [3, 4]])), X)
    usual = jax.export.Exported.mlir_module
    monkeypatch.setattr(
        jax.export.Exported, "mlir_module", lambda self: usual(self).replace(old, new)
    )
    with pytest.raises(ValueError, match="cannot be checked for NaN"):
        weights_are_sound(trace(model))


def test_an_exported_infinity_is_a_flaw_unless_it_is_a_limit():
    limit, mask = np.array([np.inf, 1], "f"), np.array([[-np.inf, 0], [1, 0]], "f")
    assert is_sound(exported(lambda x: jnp.minimum(dense(x, W), limit), X))
    assert is_sound(exported(lambda x: jax.nn.log_softmax(dense(x, W) + mask[0]), X))
    assert not is_sound(exported(lambda x: dense(x, jnp.maximum(-mask, 0)), X))
    assert not is_sound(exported(lambda x: dense(x, mask), X))
    narrow = jnp.array([[np.nan, 0], [1, 0]], jnp.float8_e4m3fn)
    assert not is_sound(exported(lambda x: dense(x, narrow.astype("f")), X))
