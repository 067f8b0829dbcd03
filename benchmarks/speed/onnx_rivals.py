"""The same loop around ONNX Runtime on a CPU, in float32 and in int8."""

import os
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnxruntime import quantization

from benchmarks.speed.torch_rivals import SIGMA, loop
from benchmarks.timing import Contender

_FOLDER = Path(tempfile.gettempdir()) / "smoothjax-speed"  # Exporting takes long, so files stay.


def onnx_loop(
    name: str,
    module: torch.nn.Module,
    shape: tuple[int, ...],
    batch: int,
    selection: int,
    *,
    int8: bool,
) -> Contender:
    """The module in ONNX Runtime. Its files are kept under this name."""
    path = _exported(name, module, shape)
    if int8:
        path = _quantized(path, module, shape)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.cpu_count()  # By default it leaves hyperthreads idle.
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def forward(rows: torch.Tensor) -> torch.Tensor:
        (logits,) = session.run(None, {"x": rows.numpy()})
        return torch.from_numpy(logits)

    sample = loop(forward, shape, batch, selection)

    def run(n: int) -> int:
        # PyTorch only draws the noise. Its idle threads would spin, and take the runtime's cores.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return sample(n)
        finally:
            torch.set_num_threads(threads)

    return run


def _exported(name: str, module: torch.nn.Module, shape: tuple[int, ...]) -> Path:
    path = _FOLDER / f"{name}.onnx"
    if not path.exists():
        _FOLDER.mkdir(exist_ok=True)
        exported = torch.onnx.export(
            module.eval(),
            (torch.rand(2, *shape),),
            input_names=["x"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
        exported.save(path)
    return path


def _quantized(source: Path, module: torch.nn.Module, shape: tuple[int, ...]) -> Path:
    """As its manual advises: with fixed scales for convolutions, and else with dynamic ones.

    Dynamic scales come from the whole batch, so no certificate would hold for that model.
    """
    path = source.with_suffix(".int8.onnx")
    if path.exists():
        return path
    convolutions = [layer for layer in module.modules() if isinstance(layer, torch.nn.Conv2d)]
    if len(convolutions) > 1:
        quantization.quantize_static(
            source,
            path,
            _NoisyRows(shape),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    else:
        quantization.quantize_dynamic(source, path, op_types_to_quantize=["MatMul", "Gemm"])
    return path


class _NoisyRows(quantization.CalibrationDataReader):
    """One batch to calibrate on."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        rows = np.random.default_rng(0).normal(0.5, SIGMA, (4, *shape))
        self._batches = iter([{"x": rows.astype(np.float32)}])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._batches, None)
