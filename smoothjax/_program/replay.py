"""Running traced code again, one operation at a time, with its rules for derivatives.

A `Program` serves sampling, which takes no derivatives, so it drops those rules. Here each
operation of JAX's trace is bound again under the caller's transformations. Code that an operation
holds, such as a loop's body or a rule for a derivative, is replayed in the same way. So none of it
comes from JAX's caches of traces, and a workaround can reach each operation in it.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from smoothjax._derivatives import instantiated
from smoothjax._program import axes
from smoothjax._program.building import flatten
from smoothjax._program.caches import afresh, tidy
from smoothjax._program.primitives import (
    CALLBACKS,
    OPAQUE,
    Code,
    Equation,
    Kind,
    array_type,
    dtypes_of,
    enclosed,
    hides_bfloat16,
    kind_of,
    rule_of,
    wrapped,
)
from smoothjax._program.program import NESTED
from smoothjax._program.signature import describe_array, parts, read

Arrays = Sequence[Any]

_JAX_FOLDER = Path(jax.__file__).parent


@dataclasses.dataclass(frozen=True)
class Operation:
    """One of JAX's equations, with what code outside this package may ask about it."""

    equation: Equation

    def bind(self, operands: Arrays) -> Arrays:
        """Its results on these operands, under the current transformations."""
        primitive = self.equation.primitive
        with self.equation.ctx.manager:
            results = primitive.bind(*operands, **primitive.get_bind_params(self.equation.params))
        return list(results) if primitive.multiple_results else [results]

    @property
    def dtypes(self) -> list[np.dtype]:
        """Those of its operands and its results."""
        return dtypes_of(self.equation)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return array_type(self.equation.outvars[0].aval).shape

    @property
    def is_broadcast(self) -> bool:
        return rule_of(self.equation) is axes.broadcast

    @property
    def is_elementwise(self) -> bool:
        return rule_of(self.equation) is axes.elementwise

    @property
    def hides_bfloat16(self) -> bool:
        """Whether it computes in that type where a replay cannot follow it."""
        return hides_bfloat16(self.equation)


# Gives an operation's results from its operands, as `Operation.bind` does.
Binder = Callable[[Operation, Arrays], Arrays]


@dataclasses.dataclass(frozen=True)
class Recording:
    """What a function does now, on arguments of certain types.

    Attributes:
        code: JAX's trace of it.
        structure: That of the pytree which it returns.
    """

    code: core.ClosedJaxpr
    structure: jax.tree_util.PyTreeDef

    @classmethod
    def of(cls, function: Callable[..., Any], *arguments: Any) -> Self:
        """Traces the function, and every function that it calls, anew."""
        with afresh():
            code, result = jax.make_jaxpr(function, return_shape=True)(*arguments)
        held = [array for array in code.consts if not isinstance(array, jax.core.Tracer)]
        tidy(sum(getattr(array, "nbytes", 0) for array in held))
        return cls(code, jax.tree.structure(result))

    def is_what_a_call_does(self, function: Callable[..., Any], *arguments: Any) -> bool:
        """Whether a plain call is sure to take none of the user's old code from JAX's caches."""
        if not all(_is_trusted(operation.equation) for operation in self.operations()):
            return False
        # A `jit` with `inline=True` leaves no operation of its own, so only a comparison finds it.
        # The wrapper is new, so JAX has no trace of it.
        usual = jax.make_jaxpr(functools.partial(function))(*arguments)
        return _description(usual) == _description(self.code)

    def replay(self, *arguments: Any, bind: Binder) -> Any:
        """The function's result. `bind` gets each operation that is no wrapper, loop or branch."""
        results = _Replay(bind).code(self.code, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(self.structure, results)

    def operations(self) -> Iterator[Operation]:
        """All of them, those in nested code too."""
        for equation in self.code.eqns:
            yield Operation(equation)
            yield from map(Operation, enclosed(equation))


@dataclasses.dataclass(frozen=True)
class _Replay:
    """The interpreter of a `Recording`."""

    bind: Binder

    def function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return Recording.of(function, *arguments).replay(*arguments, bind=self.bind)

    def code(self, code: Code, *arguments: Any) -> Arrays:
        jaxpr, constants = parts(code)
        values: dict[core.Var, Any] = dict(zip(jaxpr.constvars, constants, strict=True))
        values.update(zip(jaxpr.invars, arguments, strict=True))
        for equation in jaxpr.eqns:
            source = equation.source_info
            names = source_info_util.current_name_stack() + source.name_stack
            with source_info_util.user_context(source.traceback, name_stack=names):
                results = self._equation(equation, list(read(values, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(read(values, jaxpr.outvars))

    def _equation(self, equation: Equation, operands: Arrays) -> Arrays:
        kind = kind_of(equation)
        if kind is Kind.CALL:
            return self._wrapper(equation)(*operands)
        if kind in NESTED:
            return Operation(self._with_replayed_bodies(equation)).bind(operands)
        return self.bind(Operation(equation), operands)

    def _wrapper(self, equation: Equation) -> Callable[..., Arrays]:
        """A function that does what a wrapper does, both forwards and backwards."""
        code = wrapped(equation)
        assert code is not None

        def original(*operands: Any) -> Arrays:
            return Operation(equation).bind(operands)

        def body(*operands: Any) -> Arrays:
            return self.code(code, *operands)

        if equation.primitive is core.primitives.custom_jvp_call_p:
            return self._with_forward_rule(body, original)
        if equation.primitive is core.primitives.custom_vjp_call_p:
            return self._with_backward_rule(body, original)
        if equation.primitive is core.primitives.remat_p:
            options = {name: equation.params[name] for name in ("policy", "prevent_cse")}
            return jax.checkpoint(body, **options)
        # An inner `jit` is dropped. Its trace is new, so from Python it would compile in each call.
        return body

    def _with_forward_rule(
        self, body: Callable[..., Arrays], original: Callable[..., Arrays]
    ) -> Callable[..., Arrays]:
        """`body`, with the rule of the `original`. That is traced anew when it is needed."""

        def rule(operands: Arrays, tangents: Arrays) -> Any:
            return self.function(functools.partial(jax.jvp, original), operands, tangents)

        function = jax.custom_jvp(body)
        function.defjvp(rule)
        return function

    def _with_backward_rule(
        self, body: Callable[..., Arrays], original: Callable[..., Arrays]
    ) -> Callable[..., Arrays]:
        """The same for a `jax.custom_vjp`. Its two passes are replayed one by one."""

        def forward(*operands: Any) -> Any:
            values = jax.custom_derivatives.custom_vjp_primal_tree_values(operands)
            # The original refuses a gradient in what it has captured, so only those are asked for
            # that the caller needs.
            wanted = {place: values[place] for place, x in enumerate(operands) if x.perturbed}

            def pull_back(wanted: dict[int, Any], values: Arrays) -> Any:
                def of_wanted(wanted: dict[int, Any]) -> Arrays:
                    return original(*(wanted.get(place, x) for place, x in enumerate(values)))

                return jax.vjp(of_wanted, wanted)

            results, pullback = self.function(pull_back, wanted, values)
            # Only arrays can be saved, so the number of operands is kept in the structure.
            blanks = (None,) * len(operands)
            return results, (pullback, blanks)

        def backward(saved: Any, cotangents: Arrays) -> Any:
            pullback, blanks = saved
            given = [instantiated(cotangent) for cotangent in cotangents]
            (found,) = self.function(lambda pullback, given: pullback(given), pullback, given)
            return tuple(found.get(place) for place in range(len(blanks)))

        function = jax.custom_vjp(body)
        function.defvjp(forward, backward, symbolic_zeros=True)
        return function

    def _with_replayed_bodies(self, equation: Equation) -> Equation:
        def replayed(value: Any) -> Any:
            if type(value) is tuple:  # The branches of a `cond`.
                return tuple(map(replayed, value))
            if not isinstance(value, Code):
                return value
            return jax.make_jaxpr(functools.partial(self.code, value))(*value.in_avals)

        params = {name: replayed(value) for name, value in equation.params.items()}
        return equation.replace(params=params)


def _is_trusted(equation: Equation) -> bool:
    """Whether any code that it holds is JAX's own, such as `relu`, and has captured nothing."""
    kind = kind_of(equation)
    if kind in {*NESTED, *OPAQUE, *CALLBACKS}:
        return False
    if kind is not Kind.CALL:
        return True
    code = wrapped(equation)
    assert code is not None
    jaxpr, constants = parts(code)
    source = Path(jaxpr.debug_info.func_filename or "")
    return source.is_relative_to(_JAX_FOLDER) and not constants


def _description(code: core.ClosedJaxpr) -> Hashable:
    """Two traces have equal ones if they do the same operations on the same captured arrays."""
    program = flatten(code, jax.ShapeDtypeStruct((), jnp.float32))
    # Each trace has its own view of a NumPy array.
    arrays = [
        id(x) if isinstance(x, jax.Array | jax.Ref) else describe_array(x) for x in program.weights
    ]
    return program.body, tuple(arrays)
