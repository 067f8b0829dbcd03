"""What every noise family provides, and what several of them share.

`Noise` is the whole interface between a family and the library. After it come the questions that
the library asks about a family, the lookup of one by its stored name, and the samplers' parts.
"""

import abc
import dataclasses
import inspect
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._bounds.elementary import log
from smoothjax._pytree import Pytree
from smoothjax._validation import as_float, check_positive, is_traced

# Random bits: two arrays of independent, uniform uint32 words, with an entry for each feature.
Bits = tuple[jax.Array, jax.Array]
Shape = tuple[int, ...]

# An input is refused once neighbouring floats near it are this share of the noise scale apart.
_COARSEST_SPACING = 2.0**-9
# The members' names in release 0.1.0. To ignore an override under one of them would be unsound.
_RENAMED = {
    "_accepts": "accepts_input",
    "_add": "add_to_inputs",
    "_check_shape": "check_input_shape",
    "_deviation": "deviation_in_scales",
    "_per_feature": "scale_per_feature",
    "_raveled": "for_flat_inputs",
    "_raw_scale": "scale_as_given",
    "_refusal": "describe_refusal",
    "_region": "for_certificate",
    "_scale": "checked_scale",
    "_scale_name": "scale_field_name",
    "_score": "score_from_bounds",
}


class Noise(Pytree, abc.ABC):
    """The base class of noise families: subclass it as a frozen dataclass to add one.

    A family must define `norm`, `draw` and `radius`. The other members have defaults, which suit
    noise that is added to the input and certifies a ball. The library uses no member that is not
    listed here. It cannot check your proof, so each method says what the guarantee needs from it.

    The first field is the family's scale, a positive number. Every field is a leaf of the pytree
    and may be traced, unless it is declared with `dataclasses.field(metadata={"static": True})`.
    A field declared with `init=False` is derived: `__post_init__` sets it, and files omit it.

    The methods get the result of the votes as a *score* `z = Phi^-1(p)`, where `p` is a lower bound
    on the probability of the top class and `Phi` is the standard normal distribution function.
    Unlike `p`, the score keeps its precision when `p` is close to 1.

    Attributes:
        norm: The norm in which the family states its radius: 0, 1, 2 or `math.inf`.
        scale_per_feature: Whether the scale may be an array that broadcasts to one input. If so,
            `radius` must hold in every direction, and `for_flat_inputs` must flatten the scale.
        deviation_in_scales: The standard deviation of the noise, divided by the scale. It guides
            training, and no certificate depends on it.
        accepts_integer_inputs: Whether the inputs may be integers, such as tokens. If so,
            `add_to_inputs` and `accepts_input` must be defined for them.
    """

    norm: ClassVar[float]
    scale_per_feature: ClassVar[bool] = False
    deviation_in_scales: ClassVar[float] = 1.0
    accepts_integer_inputs: ClassVar[bool] = False

    @abc.abstractmethod
    def draw(self, bits: Bits) -> jax.Array:
        """Turns random bits into noise of the same shape, in float32 or wider.

        The result must have the distribution that `radius` assumes, far into its tails. Each row
        must depend only on that row's bits and on the fields.

        Args:
            bits: Two arrays of independent, uniform uint32 words, shaped `[..., features]`.
        """

    @abc.abstractmethod
    def radius(self, z: jax.Array) -> jax.Array:
        """The radius, in the family's `norm`, that each score `z >= 0` proves.

        It must round down, and must not fall as `z` grows. Training differentiates it.
        """

    def radius_in(self, z: jax.Array, norm: float, shape: Shape) -> jax.Array:
        """The radius that one score proves in another norm, for one input of this shape.

        It must round down. By default, it is the radius of the largest ball in `norm` that fits
        inside the ball of `radius`.
        """
        return self.radius(z) * _inscribed(norm, self.norm, math.prod(shape))

    def covers(self, z: jax.Array, delta: jax.Array) -> jax.Array:
        """Whether the score `z` proves that adding `delta` to one input keeps its prediction.

        It must be false where rounding leaves doubt, and for NaN. By default, it is true strictly
        inside the ball of `radius`.
        """
        return jnp.linalg.norm(delta.ravel(), self.norm) * (1 + 1e-6) < self.radius(z)

    def score_from_bounds(self, z_top: jax.Array, z_rest: jax.Array | None = None) -> jax.Array:
        """Turns the confidence bounds into the score that `radius`, `radius_in` and `covers` get.

        The class is certified where the score is positive. It must round down, must not fall as
        a bound grows, and must not be positive where a bound is NaN or minus infinity. This is
        the place to allow for a sampler's error. By default the score is `z_top`.

        Args:
            z_top: Lower bounds on `Phi^-1(p_top)`.
            z_rest: With `bound="runner_up"`, lower bounds on `Phi^-1(1 - p_runner_up)`.

        Raises:
            ValueError: If `z_rest` is given and the family has no proof that uses it.
        """
        if z_rest is not None:
            raise ValueError(
                f"The runner-up bound is not proved for {type(self).__name__} noise. "
                'Use `bound="one_vs_rest"`, and do not pass a runner-up count.'
            )
        return z_top

    def add_to_inputs(self, inputs: jax.Array, noise: jax.Array) -> jax.Array:
        """The noisy copies that the model sees. By default, the sum.

        It must work entry by entry and keep the dtype of `inputs`. `radius` must be proved for
        these copies. `attack` needs gradients to reach `inputs`.

        Args:
            inputs: Inputs, which broadcast against `noise`.
            noise: What `draw` returned, with its last axis in the shape of one input.
        """
        return inputs + noise.astype(inputs.dtype)

    def log_density(self, noise: jax.Array) -> jax.Array:
        """The log density of each row that `draw` returned, up to a constant.

        Defining it makes `certify` and `vote_shares` differentiable. It must be differentiable in
        the noise and in the fields, and finite everywhere. The noise must be added to the inputs.
        No certificate depends on it.

        Args:
            noise: Shaped `[rows, features]`.
        """
        raise NotImplementedError

    def stretch(self, directions: jax.Array) -> jax.Array:
        """Multiplies by the square root of the noise's covariance. It only guides training.

        Args:
            directions: Shaped like a batch of inputs.
        """
        deviation = self.checked_scale * self.deviation_in_scales
        return directions * jnp.broadcast_to(deviation, directions.shape)

    def check_input_shape(self, shape: Shape) -> None:
        """Raises `ValueError` unless the proof holds for one input of this shape.

        It runs before any sampling, and the fields may be traced. An override should call this
        one, which refuses a scale that does not broadcast to one input.
        """
        scale_shape = np.shape(self.scale_as_given)
        if not _broadcasts_to(scale_shape, shape):
            raise ValueError(
                f"`{self.scale_field_name}` has shape {scale_shape}, which does not broadcast to "
                f"the shape of one input, {shape}. All inputs must share the same scale: choosing "
                "one for each input would make the certificates unsound."
            )

    def accepts_input(self, x: jax.Array) -> jax.Array:
        """Whether the proof holds for the one input `x`, as a boolean scalar.

        It must be false if `x` has a NaN or an infinity. If it is false for a finite input,
        `certify` raises `ValueError`, or abstains if the input is traced. By default, an input is
        refused if it is so large that rounding would absorb part of the noise.
        """
        return jnp.all(self._leaves_room_for_noise(x))

    def _leaves_room_for_noise(self, x: jax.Array) -> jax.Array:
        limit = self.checked_scale * (_COARSEST_SPACING / float(jnp.finfo(x.dtype).eps))
        return jnp.abs(x) < jnp.broadcast_to(limit, x.shape)

    def describe_refusal(self) -> str:
        """Says why `accepts_input` refuses a finite input, and what to do about it.

        The text completes an error message that begins with the input's name.
        """
        return (
            f"is too large for {self}: rounding would absorb part of the noise. "
            f"Centre or rescale the inputs, or raise `{self.scale_field_name}`."
        )

    def for_flat_inputs(self, shape: Shape) -> "Noise":
        """The noise whose `draw` is called for inputs of this shape. By default, this one.

        `draw` sees the features on one axis, in row-major order. A family with a value for each
        feature must return a copy that holds its values in that order, and is otherwise the same.
        """
        return self

    def for_certificate(self) -> "Noise":
        """The noise that a certificate keeps for each input. By default, this one.

        A family may return a copy without the large fields that only sampling needs. The copy
        must give the same answers from `radius`, `radius_in` and `covers`.
        """
        return self

    @property
    def checked_scale(self) -> jax.Array:
        """The scale in float32 or wider, and NaN where a traced one is not positive and finite.

        Use it in formulas. If any entry of it is NaN, every input gets an abstention.
        """
        scale = as_float(self.scale_as_given)
        return jnp.where((scale > 0) & (scale < jnp.inf), scale, jnp.nan)

    @property
    def scale_as_given(self) -> Any:
        """The value of the scale's field. Unlike `checked_scale`, it stays concrete under `jit`."""
        return getattr(self, self.scale_field_name)

    @property
    def scale_field_name(self: Any) -> str:
        """The name of the field that holds the scale: the first."""
        return dataclasses.fields(self)[0].name

    def __post_init__(self) -> None:
        """Requires a positive, finite scale, and stores a concrete one as float32.

        An override should call this one, then check its other fields and set the derived ones
        with `object.__setattr__`. It does not run when JAX rebuilds the object from its leaves.
        """
        name = self.scale_field_name
        value = self.scale_as_given
        self._check_scale(name, value)
        if isinstance(value, list | tuple):
            value = jnp.asarray(value) if is_traced(value) else np.asarray(value)
        if np.ndim(value) and not self.scale_per_feature:
            raise ValueError(f"`{name}` must be a scalar, but has shape {np.shape(value)}.")
        if not is_traced(value):  # So that 1, 1.0 and np.float64(1) share compiled code.
            value = np.array(value, np.float32)[()]  # `[()]` unwraps an array without axes.
        object.__setattr__(self, name, value)

    def _check_scale(self, name: str, value: Any) -> None:
        check_positive(name, value)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        defined: set[str] = set()
        for base in cls.__mro__:
            defined.update(vars(base), inspect.get_annotations(base))
        for old, new in _RENAMED.items():
            if old in defined:
                raise TypeError(
                    f"{cls.__name__} defines `{old}`, which is never called. Name it `{new}`."
                )

    def __repr__(self: Any) -> str:
        fields = [field.name for field in dataclasses.fields(self) if field.init]
        values = ", ".join(f"{name}={_shown(getattr(self, name))}" for name in fields)
        return f"{type(self).__name__}({values})"


def _shown(value: object) -> str:
    """NumPy would pad the sigmas of a table to one width, and give each of them an exponent."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        short = {"float_kind": "{:g}".format}
        return np.array2string(value, 10**6, separator=", ", formatter=short)  # type: ignore[arg-type]
    return str(value)


def check_noise(noise: object) -> None:
    """Requires a noise family. The usual mistake is to pass a bare sigma."""
    if not isinstance(noise, Noise):
        raise TypeError(
            f"`noise` must be a noise family, such as `sj.Gaussian(0.5)`, not {noise!r}."
        )


def is_added(noise: Noise) -> bool:
    """Whether a noisy copy is simply the input plus what `draw` returned."""
    return type(noise).add_to_inputs is Noise.add_to_inputs


def has_density(noise: Noise) -> bool:
    """Whether `log_density` is that of the noisy copies. A subclass may have changed them."""
    if not is_added(noise):
        return False
    for base in type(noise).__mro__:
        if "log_density" in vars(base):
            return True
        if "draw" in vars(base):  # It is newer than any density, which is of other noise then.
            return False
    return False


def families(base: type = Noise) -> dict[str, type]:
    """Every noise family by name. If names clash, a built-in one wins, or else the latest."""
    found: list[type] = []
    children: list[type] = base.__subclasses__()
    for child in children:
        found += families(child).values()
        if not inspect.isabstract(child):
            found.append(child)
    # The last of a name stays in the dictionary, and the sort is stable.
    return {family.__name__: family for family in sorted(found, key=is_built_in)}


def is_built_in(family: type) -> bool:
    return family.__module__.startswith("smoothjax.")


def rebuild_noise(description: dict[str, Any]) -> Noise | None:
    """The noise that a file describes. None for a user's family that has not been imported."""
    fields = dict(description)
    family = families().get(fields.pop("kind"))
    if family is None:
        return None
    for field in dataclasses.fields(family):
        value = fields.get(field.name)
        if isinstance(value, list):  # A static field must be hashable, and any other is an array.
            fields[field.name] = tuple(value) if field.metadata.get("static") else np.array(value)
    return family(**fields)


def _broadcasts_to(shape: Shape, target: Shape) -> bool:
    if len(shape) > len(target):
        return False
    from_the_end = zip(reversed(shape), reversed(target), strict=False)
    return all(size in (1, wanted) for size, wanted in from_the_end)


def _inscribed(inner: float, outer: float, size: int) -> float:
    """The radius of the largest `inner`-norm ball in the unit `outer`-norm ball. Rounds down."""
    if outer == 0:  # However small the ball, it has points that differ in every feature.
        return 0.0
    exponent = 1 / inner - 1 / outer
    if exponent >= 0:
        return 1.0
    return size**exponent * (1 - 1e-6)  # The ball touches along the diagonal.


def random_sign(bits: Bits, magnitude: jax.Array) -> jax.Array:
    """Applies the first of the 64 bits as a sign."""
    return jnp.where(bits[0] >> 31 == 1, -magnitude, magnitude)


def exponential(bits: Bits) -> jax.Array:
    """A standard exponential from the bits after the sign.

    Its largest value is about 43. With the usual 24 bits, the tail would end at 17.
    """
    high = (bits[0] & 0x7FFFFFFF).astype(jnp.int32).astype(jnp.float32)
    low = (bits[1] >> 1).astype(jnp.int32).astype(jnp.float32)
    # Float32 keeps 24 significant bits, so the second word matters only where the first is small.
    # That is the far tail. The half keeps the sum above 0.
    uniform = high * 2.0**-31 + (low + 0.5) * 2.0**-62
    return -log(uniform)
