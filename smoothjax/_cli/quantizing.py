"""`--dtype` for a model that has no such setting of its own: `quantize`, on the command's data.

Shards, seeds and resumed commands must all certify one model. So it is calibrated with a fixed key,
on inputs from the whole data set. It is also kept beside the log, in a file that is named after all
that it was made from. A later command takes it from there, since another machine may round its
scales otherwise.
"""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from smoothjax._checkpoints.checkpoint import load, save
from smoothjax._checkpoints.rebuilding import rebuilds_alike
from smoothjax._cli.telling import say
from smoothjax._data.intake import intake_of
from smoothjax._data.labelled import Examples, rows_at, scaled
from smoothjax._data.matching import in_model_order
from smoothjax._devices.hosts import digest
from smoothjax._files.formats import describe
from smoothjax._noise.base import Noise
from smoothjax._program.fingerprint import fingerprints
from smoothjax._program.modules import evaluation_copy
from smoothjax._program.stored import NotStorable
from smoothjax._program.tracing import trace_model
from smoothjax._quantization.quantize import MOST_INPUTS, evenly_spaced, quantize


def quantized_for(
    out: Path, model: Any, inputs: Any, labels: np.ndarray | None, noise: Noise, dtype: str
) -> Any:
    """The model in this type, for a command whose log is `out`."""
    integers = noise.accepts_integer_inputs
    readable = Examples.of(in_model_order(model, inputs), labels, integers=integers).inputs
    sample = scaled(rows_at(readable, evenly_spaced(len(readable), MOST_INPUTS)), integers)
    is_finite = np.isfinite(sample).reshape(len(sample), -1).all(1)
    sample = sample[is_finite]  # The run itself reports the others.

    path = out.with_name(f"{dtype}-{_origin(model, sample, noise)}.safetensors")
    if not path.exists():
        fast = quantize(jax.random.key(0), model, sample, noise, dtype=dtype, verbose=False)
        say(fast.report)
        # Another shard may have been quicker, and then its model counts.
        if not path.exists() and not _save_whole(path, fast, noise):
            say(f"The certificates are for the model in {dtype}.")
            return fast
    fast = load(path, noise=noise).model
    fast.intake = intake_of(model)  # This command's own options may have changed it.
    say(f"The certificates are for the model in {path}, so predict with that.")
    return fast


def _save_whole(path: Path, model: Any, noise: Noise) -> bool:
    """Saves it if a checkpoint can hold all of it, which none can of a PyTorch module."""
    if not rebuilds_alike(model):
        return False
    try:
        save(path, model, noise)
    except NotStorable:
        return False
    return True


def _origin(model: Any, sample: np.ndarray, noise: Noise) -> str:
    """A fingerprint of what the quantised model is made from."""
    inputs_type = jax.ShapeDtypeStruct(sample.shape, jax.dtypes.canonicalize_dtype(sample.dtype))
    program = trace_model(evaluation_copy(model), inputs_type, 1)
    text = repr((fingerprints(program), describe(noise)))
    return digest([sample, np.frombuffer(text.encode(), np.uint8)])
