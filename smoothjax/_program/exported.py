"""Reading what the guards must know from the code of a `jax.export.Exported`.

An exported function is one sealed step, with its weights written into its StableHLO. JAX offers
that only as text, which is read here with patterns. A later release may write it otherwise. Then a
pattern would find nothing, and a NaN would pass. So the reader accounts for every array of floats
that comes from nowhere, and refuses the model if it cannot.
"""

import re
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

_FLOAT = r"bf16|f\d+\w*"
_SPELLINGS = {"float32": "f32>", "bfloat16": "bf16>"}
_FLOAT_ARRAY = rf"tensor<(?:\d+x)+({_FLOAT})>"  # Scalars are not weights.
# As in `%cst = stablehlo.constant dense<[1.0, 0x7FC00000]> : tensor<2xf32>`. The entries of a
# large array are instead one string of bytes, `"0x0000803F..."`.
_ENTRIES = r'"0x[0-9A-F]*"|[-+.,\[\] 0-9A-Fex]*'
_CONSTANT = re.compile(rf"\s*(%\w+) = \w+\.constant dense<({_ENTRIES})> : {_FLOAT_ARRAY}")
_WITHOUT_OPERANDS = re.compile(rf"\s*%\S+ = \"?([\w.]+)[^%]*{_FLOAT_ARRAY}[^%]*")
_HOLD_NO_ENTRIES = {"stablehlo.iota", "stablehlo.custom_call", "func.call", "call"}
_OPERATION = re.compile(r"\s*(%\w+) = stablehlo\.(\w+)")
_REARRANGING = re.compile(r"\w*(broadcast_in_dim|reshape|convert|transpose|slice)")
_UNREADABLE = (
    "`model` calls an exported function whose code smoothjax cannot read on JAX {}, so its weights "
    "cannot be checked for NaN. Pass the function that was exported, or update smoothjax."
)


def mentions_bfloat16(exported: jax.export.Exported) -> bool:
    """Whether any value in the code has that type."""
    return "bf16>" in _text_of(exported)


def suspect_floats(exported: jax.export.Exported) -> Iterator[np.ndarray]:
    """Of each array of floats in the code, some entries, among them every NaN and infinity.

    An array that is only an upper limit may hold infinity, which is then left out. The infinity
    of a kernel, of either sign, is given as NaN.
    """
    for function in _text_of(exported).split("func.func"):
        for name, values in _constants(function):
            users = _users(name, function) if np.isinf(values).any() else set()
            if users & {"dot_general", "convolution"}:
                yield np.array([np.nan])
            elif users == {"minimum"}:
                yield values[values != np.inf]
            else:
                yield values


def _text_of(exported: jax.export.Exported) -> str:
    """The code, if its function, its result and its types are written as expected."""
    text = exported.mlir_module()
    returned = {aval.dtype.name for aval in exported.out_avals}
    expected = ["func.func", "return", "tensor<"]
    expected += [spelling for name, spelling in _SPELLINGS.items() if name in returned]
    if not all(part in text for part in expected):
        raise ValueError(_UNREADABLE.format(jax.__version__))
    return text


def _constants(function: str) -> Iterator[tuple[str, np.ndarray]]:
    """The name of each array of floats, and those of its entries that are in hexadecimal.

    Those are all of a large array. A small one has decimals, which cannot spell NaN or infinity.
    """
    for line in function.splitlines():
        constant = _CONSTANT.match(line)
        if constant is None:
            source = _WITHOUT_OPERANDS.fullmatch(line)
            if source is not None and source[1] not in _HOLD_NO_ENTRIES:
                raise ValueError(_UNREADABLE.format(jax.__version__))
            continue
        name, entries, type_name = constant.groups()
        numbers = [bytes.fromhex(digits) for digits in re.findall(r"0x(\w+)", entries)]
        if not entries.startswith('"'):  # In a list, each number has its highest byte first.
            numbers = [number[::-1] for number in numbers]
        yield name, np.frombuffer(b"".join(numbers), _dtype_named(type_name)).astype(np.float64)


def _dtype_named(name: str) -> np.dtype:
    """From MLIR's name to NumPy's: `f32` to `float32`, and `f8E4M3FN` to `float8_e4m3fn`."""
    name = name.lower().replace("f", "float", 1)
    return jnp.dtype(re.sub(r"(\d)e", r"\1_e", name, count=1))


def _users(name: str, function: str) -> set[str]:
    """The operations of an exported function that take a value, perhaps after it is rearranged."""
    found = set[str]()
    for line in re.findall(rf"^ *\S.*[ (]{name}\b.*$", function, re.MULTILINE):
        used = _OPERATION.match(line)
        if used is None:
            found.add("other")
            continue
        output, operation = used.groups()
        if _REARRANGING.fullmatch(operation):
            found |= _users(output, function)
        else:
            found.add(operation)
    return found
