"""Digests of a model that are the same in every process, by which a log knows its model.

They are taken from the program's weights and signatures. Whatever has no lasting form, such as a
Python function, is left out. `_runs/behaviour.py` makes up for that by running the model.
"""

import enum
import hashlib

import numpy as np

from smoothjax._program.foreign import foreign
from smoothjax._program.program import Body, Load, Program, Step
from smoothjax._program.signature import Signature, Variable, describe_array


def fingerprints(program: Program) -> dict[str, str]:
    """One digest of the weights, and one of the operations.

    Logs of every release store the first, so what it covers must never change: weights that are
    captured inside control flow count among the operations.
    """
    weights = hashlib.sha256()
    operations = hashlib.sha256()
    outermost = {step for step in program.body.steps if isinstance(step, Load)}

    def visit(value: object) -> None:
        if isinstance(value, Signature):  # The weights' digests have their types already.
            visit(tuple(value._replace(operand_types=())))
        elif isinstance(value, tuple):
            for part in value:
                visit(part)
        elif isinstance(value, Body):
            visit((value.steps, value.result_signature))
        elif isinstance(value, Step):
            visit((value.signature, value.bodies))
            network = foreign(value)
            if network is not None:
                weights.update(network.fingerprint())
        elif isinstance(value, Load):
            digest = weights if value in outermost else operations
            digest.update(repr(describe_array(program.weights[value.weight])).encode())
        elif isinstance(value, str | bytes | int | float | np.dtype | enum.Enum | Variable):
            operations.update(repr(value).encode())

    visit(program.body)
    return {"weights": weights.hexdigest()[:16], "operations": operations.hexdigest()[:16]}
