"""From a quantised model to settings and tensors, and back.

Such a model is a list of steps, whatever code it came from, so the file holds all of it.
"""

import hashlib
import json
from typing import Any

import jax
import jax.numpy as jnp

from smoothjax._guards.demands import SigmaDemand
from smoothjax._pooling import pooled_shape
from smoothjax._program.signature import describe_array
from smoothjax._program.stored import NotStorable, from_stored, to_stored
from smoothjax._quantization.quantized_model import Quantized, RowType


def flatten_quantized(model: Quantized) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its settings and its tensors."""
    try:
        program, tensors = to_stored(model._program)
    except NotStorable as error:
        raise NotStorable(
            f"This quantised model has a step that a checkpoint cannot hold: `{error}`. Keep the "
            "original, from which `quantize` makes the same model again, or use `jax.export`."
        ) from None
    settings = {
        "dtype": model.dtype,
        "layers": model.layers,
        "lowered_layers": model.lowered_layers,
        "num_classes": model._program.output.shape[-1],
        "takes": [[list(shape), dtype] for shape, dtype in model._takes],
        "context": list(model._context_names),
        "pooling": model._pooling,
        # Other demands are on the weights, which were checked and cannot change.
        "sigmas": [each.sigma for each in model._demands if isinstance(each, SigmaDemand)],
        "program": program,
    }
    return settings | {"checksum": _checksum(settings, tensors)}, tensors


def rebuild_quantized(settings: dict[str, Any], tensors: dict[str, Any]) -> Quantized:
    """Nothing else would show a wrong scale or a missing check, so the checksum must match."""
    covered = {name: value for name, value in settings.items() if name != "checksum"}
    if settings["checksum"] != _checksum(covered, tensors):
        raise ValueError("the model does not match its checksum, so the file is damaged.")
    takes = tuple(RowType(tuple(shape), dtype) for shape, dtype in settings["takes"])
    one_row = [jax.ShapeDtypeStruct((1, *shape), jnp.dtype(dtype)) for shape, dtype in takes]
    pooled = pooled_shape(one_row[0].shape, settings["pooling"])
    one_row[0] = jax.ShapeDtypeStruct(pooled, one_row[0].dtype)
    return Quantized(
        _program=from_stored(settings["program"], tensors, one_row),
        _takes=takes,
        _context_names=tuple(settings.get("context", ())),
        _pooling=settings["pooling"],
        _demands=tuple(SigmaDemand(sigma) for sigma in settings["sigmas"]),
        dtype=settings["dtype"],
        lowered_layers=settings["lowered_layers"],
        layers=settings["layers"],
    )


def _checksum(settings: dict[str, Any], tensors: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(repr((name, describe_array(tensors[name]))).encode())
    return digest.hexdigest()[:16]
