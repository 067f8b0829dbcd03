"""Families that users write."""

import ast
import copy
import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import smoothjax as sj
from tests.helpers import KEY, ROOT, threshold

family = dataclasses.dataclass(frozen=True)

HOOKS = {
    "_accepts": "accepts_input",
    "_add": "add_to_inputs",
    "_check_shape": "check_input_shape",
    "_raveled": "for_flat_inputs",
    "_refusal": "describe_refusal",
    "_region": "for_certificate",
    "_score": "score_from_bounds",
}
VALUES = {
    "_deviation": "deviation_in_scales",
    "_per_feature": "scale_per_feature",
    "_raw_scale": "scale_as_given",
    "_scale": "checked_scale",
    "_scale_name": "scale_field_name",
}


@family
class Everything(sj.Noise):
    """Each member leaves a mark on a result. The family proves nothing."""

    scale: float
    limit: int = dataclasses.field(default=10, metadata={"static": True})
    offset: np.ndarray = dataclasses.field(init=False)

    norm = 1
    scale_per_feature = True
    deviation_in_scales = 4.0

    def __post_init__(self):
        super().__post_init__()
        object.__setattr__(self, "offset", np.float32(self.limit / 2))

    def draw(self, bits):
        return jnp.broadcast_to(self.checked_scale, bits[0].shape)

    def radius(self, z):
        return 2 * z

    def radius_in(self, z, norm, shape):
        return z * math.prod(shape)

    def covers(self, z, delta):
        return delta.max() < z

    def score_from_bounds(self, z_top, z_rest=None):
        return jnp.minimum(z_top, 0.5 if z_rest is None else 0.25)

    def add_to_inputs(self, inputs, noise):
        return inputs * noise + self.offset

    def check_input_shape(self, shape):
        super().check_input_shape(shape)
        if math.prod(shape) > self.limit:
            raise ValueError("Too many features.")

    def accepts_input(self, x):
        return super().accepts_input(x) & (x.max() < self.limit)

    def describe_refusal(self):
        return f"is over {self.limit}."

    def for_flat_inputs(self, shape):
        return dataclasses.replace(self, scale=jnp.broadcast_to(self.scale_as_given, shape).ravel())

    def for_certificate(self):
        light = copy.copy(self)
        object.__setattr__(light, "offset", None)
        return light


def certify(noise, x, **options):
    return sj.certify(KEY, threshold, x, noise, num_samples=100, **options)


@pytest.mark.slow
def test_the_library_uses_every_member_of_a_users_family():
    noise, x = Everything([[1.0], [2.0]]), -jnp.ones((1, 2, 2))
    seen = sj.noisy_logits(KEY, lambda x: x.reshape(-1, 4), x, noise, num_samples=1)
    np.testing.assert_array_equal(seen, [[[4, 4, 3, 3]]])

    cert = certify(noise, x)
    assert cert.prediction == 1 and cert.norm == 1 and cert.radius == 1
    assert certify(noise, x, bound="runner_up").radius == 0.5
    assert cert.radius_in(2) == 2
    assert cert.covers(-0.4 * x) and not cert.covers(-0.6 * x)
    assert not any(np.all(leaf == noise.offset) for leaf in jax.tree.leaves(cert))

    with pytest.raises(ValueError, match="Too many features"):
        certify(noise, jnp.ones((1, 2, 6)))
    with pytest.raises(ValueError, match=r"`inputs\[0\]` is over 10\."):
        certify(noise, x + 20)
    assert jax.jit(certify)(noise, x + 20).prediction == sj.ABSTAIN


def test_training_reads_the_standard_deviation():
    logits = jnp.array([[[1.0, 0], [1.2, 0], [1.4, 0]]])

    def loss(noise):
        return sj.soft_radius_loss(logits, jnp.array([0]), noise, max_handicap=1.0)

    assert loss(Everything(1.0)) == loss(sj.Gaussian(4.0)) != loss(sj.Gaussian(1.0))


def test_the_library_uses_no_private_member():
    private = {*HOOKS, *VALUES, *(name for name in vars(sj.QuantizedGaussian) if name[0] == "_")}
    for path in (ROOT / "smoothjax").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and not node.attr.startswith("__"):
                is_own = ast.unparse(node.value) == "self"
                assert is_own or node.attr not in private, path


def test_every_public_member_is_documented():
    guide = (ROOT / "docs" / "guides" / "own-noise.md").read_text()
    for name in (name for name in dir(sj.Noise) if name[0] != "_"):
        member = getattr(sj.Noise, name)
        is_constant = isinstance(member, bool | float)
        assert f"{name}:" in sj.Noise.__doc__ if is_constant else member.__doc__, name
        assert f"`{name}`" in guide or f"def {name}(" in guide, name


@pytest.mark.parametrize("old, new", {**HOOKS, **VALUES}.items())
def test_a_former_name_is_refused_with_the_new_one(old, new):
    mixin = type("Mixin", (), {old: object()})
    for bases, members in ((), {old: 1}), ((mixin,), {}), ((), {"__annotations__": {old: float}}):
        with pytest.raises(TypeError, match=f"`{old}`.*`{new}`"):
            type("Old", (*bases, sj.Gaussian), members)
