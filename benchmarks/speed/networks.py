"""The networks that are timed, each with its twin in PyTorch. None needs a download."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import smoothjax as sj
from benchmarks import torch_models
from benchmarks.speed.torch_rivals import SIGMA

ON_GPU = jax.default_backend() == "gpu"
NOISE = sj.Gaussian(SIGMA)


class Size(NamedTuple):
    """The samples of one timed call, and the batch sizes from which a peer takes its best."""

    samples: int
    batches: tuple[int, ...]


class Case(NamedTuple):
    """A network. Its `shape` is that of an input, with the channels last."""

    title: str
    ours: Callable[..., nnx.Module] | None
    theirs: Callable[[], Any]
    shape: tuple[int, ...]
    on_cpu: Size
    on_gpu: Size

    @property
    def size(self) -> Size:
        return self.on_gpu if ON_GPU else self.on_cpu

    @property
    def torch_shape(self) -> tuple[int, ...]:
        return (self.shape[-1], *self.shape[:-1])

    def inputs(self, count: int) -> np.ndarray:
        return np.random.default_rng(0).random((count, *self.shape), np.float32)

    def network(self) -> nnx.Module:
        """Ours, with random weights that give values of the sizes that a trained one has."""
        assert self.ours is not None
        network = self.ours(rngs=nnx.Rngs(0))
        rows = self.inputs(1) + SIGMA * jax.random.normal(jax.random.key(0), (16, *self.shape))
        if isinstance(network, sj.models.ViT):  # Its head starts at zero.
            head = network.head.kernel
            head[...] = 0.02 * jax.random.normal(jax.random.key(1), head.shape)
        if isinstance(network, sj.models.ResNet):
            _settle(network, rows)
        network.eval()
        return network


@nnx.jit
def _settle(network: Any, rows: jax.Array) -> None:
    """Fits each BatchNorm to the rows, and shifts the logits so that their votes are divided.

    A fresh ResNet-110 overflows float16, and gives every vote to one class whatever goes wrong.
    """
    for blocks in network.stages:
        for block in blocks:
            block.layers[-1].norm.scale[...] *= 0.25
    network.set_attributes(momentum=0.0)
    logits = network(rows)
    # All but ten classes are ruled out, so that each of those gets many votes.
    is_kept = jnp.arange(logits.shape[1]) < 10
    network.head.bias[...] -= logits.mean(0) + jnp.where(is_kept, 0, jnp.ptp(logits))


def _resnet(depth: int, side: int, on_cpu: Size, on_gpu: Size) -> Case:
    classes = 10 if side == 32 else 1000
    ours = functools.partial(sj.models.ResNet, depth, classes)
    theirs = functools.partial(torch_models.resnet, depth, classes)
    return Case(f"ResNet-{depth}", ours, theirs, (side, side, 3), on_cpu, on_gpu)


def _timm_vit() -> Any:
    import timm

    return timm.create_model("vit_base_patch16_224")


CASES = {
    "mlp": Case(
        "MLP",
        functools.partial(sj.models.MLP, 784, 10),
        torch_models.mlp,
        (784,),
        on_cpu=Size(2**18, (512, 2048)),
        on_gpu=Size(2**25, (2**15, 2**17)),
    ),
    "lenet": Case(
        "LeNet",
        functools.partial(sj.models.LeNet, (28, 28, 1), 10),
        torch_models.lenet,
        (28, 28, 1),
        on_cpu=Size(2**15, (128,)),
        on_gpu=Size(2**22, (4096, 16384)),
    ),
    "resnet20": _resnet(20, 32, Size(4096, (32,)), Size(2**19, (4096,))),
    "resnet110": _resnet(110, 32, Size(1024, (32,)), Size(2**17, (4096,))),
    "resnet18": _resnet(18, 224, Size(384, (8,)), Size(2**16, (512,))),
    "resnet50": _resnet(50, 224, Size(192, (8,)), Size(2**14, (256,))),
    "vit": Case(
        "ViT-B/16",
        functools.partial(sj.models.ViT, 1000),
        _timm_vit,
        (224, 224, 3),
        on_cpu=Size(64, (8,)),
        on_gpu=Size(2**13, (256,)),
    ),
}
# These are certified through `from_torch`, whose audit runs 64 rows of each call again.
CASES["torch-resnet50"] = CASES["resnet50"]._replace(
    title="ResNet-50 in PyTorch", ours=None, on_cpu=Size(1024, (8,))
)
CASES["torch-resnet8"] = _resnet(8, 32, Size(2100, (25, 50, 100)), Size(2100, (700,)))._replace(
    title="ResNet-8 in PyTorch", ours=None
)
