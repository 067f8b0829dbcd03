"""The precision in which programs multiply, which logs record and compilation suits itself to."""

from collections.abc import Iterable, Iterator

import jax.numpy as jnp
import numpy as np

from smoothjax._program.foreign import foreign
from smoothjax._program.primitives import PRODUCTS, Kind
from smoothjax._program.program import Program


def precision_of(programs: Iterable[Program]) -> str | None:
    """The name of the narrowest type in which any of them multiplies its rows, such as "int8".

    It is None if the rows go to code that cannot be seen into, and that does not tell.
    """
    names = {name for program in programs for name in _precisions(program)}
    if None in names:
        return None
    return min(filter(None, names), key=_order, default="float32")


def convolves_integers(program: Program) -> bool:
    return any(
        step.kind is Kind.CONVOLUTION and step.operand_types[0].dtype == np.int8
        for step in program.body.walk()
    )


def _precisions(program: Program) -> Iterator[str | None]:
    varying = program.varying()
    for step in program.body.walk():
        if varying.isdisjoint(step.outputs):
            continue
        network = foreign(step)
        if network is not None:
            yield network.precision
        elif step.kind in PRODUCTS:
            yield from (operand.dtype.name for operand in step.operand_types)
        elif not step.bodies and not step.is_plain:
            yield None


def _order(name: str) -> tuple[int, str]:
    """Of two types of one size, such as float32 and int32, the float comes first."""
    return jnp.dtype(name).itemsize, name
