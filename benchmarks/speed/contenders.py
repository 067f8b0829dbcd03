"""The ways to certify one network. Ours are whole calls of the public API, with their defaults."""

import contextlib
import copy
import dataclasses
import functools
import tempfile
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

import smoothjax as sj
from benchmarks import timing
from benchmarks.speed import torch_rivals
from benchmarks.speed.networks import CASES, NOISE, ON_GPU
from benchmarks.timing import Contender
from smoothjax._backend import tuning

KEY = jax.random.key(1)
HALF = "float16" if ON_GPU else "bfloat16"  # Whichever the peers are faster in.
_GRAPHS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE,CONVOLUTION"
# Changes to the device's tuning, which no user can make. They show whether its defaults are right.
VARIANTS: dict[str, dict[str, Any]] = {
    "unfolded": {"folds": False},
    "unpadded": {"pads_channels": False},
    "command-buffers": {"options": (("xla_gpu_enable_command_buffer", _GRAPHS),)},
    "convolution-fusion": {"options": (("xla_gpu_experimental_enable_conv_fusion", True),)},
}
PEERS = ["loop", "compiled", "frozen", "frozen-half", "onnx", "onnx-int8"]


class Entry(NamedTuple):
    """A contender, and a way to get its votes on a fixed set of noisy copies if it is ours."""

    run: Contender
    votes: Callable[[], np.ndarray] | None = None


class Field:
    """Makes the contenders for one network by name, from parts that they share.

    Ours are a type, such as `int8`, and perhaps a way to call: `int8/jit` under the caller's `jit`,
    `int8/dataset` through `certify_dataset`, or with one of `VARIANTS`. The others are `PEERS`.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.case = CASES[name]
        # A large network gets few samples, of which the usual 100 would be too many.
        self.is_large = self.case.size.samples < 2000
        self.selection = 16 if self.is_large else 100
        self._models: dict[str, Any] = {}

    def entry(self, name: str) -> Entry:
        if name in PEERS:
            return Entry(self._peer(name))
        dtype, _, way = name.partition("/")
        model = self._model(dtype)
        inputs = self._inputs(1)
        if way == "dataset":
            return Entry(functools.partial(self._certify_dataset, model))

        def certify(model: Any, inputs: jax.Array, n: int) -> sj.Certificate:
            options = {"num_samples": n, "num_selection_samples": self.selection}
            return sj.certify(KEY, model, inputs, NOISE, **options)

        if way == "jit":
            certify = jax.jit(certify, static_argnums=2)

        def run(n: int) -> int:
            with _tuned(way):
                jax.block_until_ready(certify(model, inputs, n))
            return n + self.selection

        def votes() -> np.ndarray:
            with _tuned(way):
                samples = self.case.size.samples // 4
                return np.asarray(sj.sample_counts(KEY, model, inputs, NOISE, num_samples=samples))

        return Entry(run, None if way == "jit" else votes)

    @functools.cached_property
    def _module(self) -> Any:
        return self.case.theirs().to(torch_rivals.DEVICE).eval()

    def _inputs(self, count: int) -> np.ndarray:
        inputs = self.case.inputs(count)
        return inputs if self.case.ours else np.moveaxis(inputs, -1, 1)

    def _model(self, dtype: str) -> Any:
        if dtype not in self._models:
            self._models[dtype] = self._make_model(dtype)
        return self._models[dtype]

    def _make_model(self, dtype: str) -> Any:
        if dtype == "float32":
            return self.case.network() if self.case.ours else sj.from_torch(self._module)
        model = self._model("float32")
        return sj.quantize(KEY, model, self._inputs(16), NOISE, dtype=dtype, num_samples=0)

    def _certify_dataset(self, model: Any, n: int) -> int:
        """With a log, at 1,000 samples for each input."""
        size = max(n // 1100, 1)
        data = self._inputs(size), np.zeros(size, int)
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Accuracy is")  # The labels mean nothing.
            options = {"path": f"{folder}/log.tsv", "num_samples": 1000, "progress": False}
            sj.certify_dataset(KEY, model, *data, NOISE, **options)
        return 1100 * size

    def _peer(self, name: str) -> Contender:
        """At the best of the case's batch sizes."""
        shape = self.case.torch_shape
        selection = self.selection

        @functools.cache
        def at(batch: int) -> Contender:
            if name.startswith("onnx"):
                from benchmarks.speed.onnx_rivals import onnx_loop

                file = self.name.removeprefix("torch-")
                int8 = name == "onnx-int8"
                return onnx_loop(file, self._module, shape, batch, selection, int8=int8)
            if name.startswith("frozen"):
                dtype = HALF if name == "frozen-half" else "float32"
                return torch_rivals.frozen_loop(
                    self._module, shape, batch, dtype, selection=selection
                )
            module = copy.deepcopy(self._module)
            compiled = name == "compiled"
            return torch_rivals.plain_loop(module, shape, batch, compiled, selection=selection)

        samples, batches = self.case.size
        return at(batches[0] if len(batches) == 1 else timing.fastest(at, batches, samples // 8))


def _tuned(way: str) -> contextlib.AbstractContextManager:
    if way in ("", "jit"):
        return contextlib.nullcontext()
    record = "ACCELERATOR" if ON_GPU else "CPU"
    usual = getattr(tuning, record)
    changes = VARIANTS[way] | {"options": usual.options + VARIANTS[way].get("options", ())}
    return mock.patch.object(tuning, record, dataclasses.replace(usual, **changes))
