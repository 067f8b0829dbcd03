"""The speed of `certify` through `from_torch`, beside the same module in PyTorch alone.

python -m benchmarks.speed.from_torch resnet20 --compiled
"""

import argparse
import copy
import functools

import jax
import numpy as np
import torch

import smoothjax as sj
from benchmarks.speed.torch_rivals import DEVICE, SELECTION, SIGMA, plain_loop
from benchmarks.timing import Contender, fastest, interleave, print_hardware, print_table, spread
from benchmarks.torch_models import resnet


class ViT(torch.nn.Module):
    """Six blocks of ViT-Tiny from Transformers, on patches of 4 pixels."""

    def __init__(self) -> None:
        from transformers import ViTConfig, ViTForImageClassification

        super().__init__()
        config = ViTConfig(
            hidden_size=192,
            num_attention_heads=3,
            intermediate_size=768,
            num_hidden_layers=6,
            image_size=32,
            patch_size=4,
        )
        self.network = ViTForImageClassification(config)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.network(x).logits


# The module, its input, the batch sizes that PyTorch chooses from, and the samples in a round.
CASES = {
    "resnet20": (lambda: resnet(20, 10), (3, 32, 32), (32, 64, 128), 10_000),
    "vit": (ViT, (3, 32, 32), (16, 32, 64), 4000),
}


def forward_pass(module: torch.nn.Module, shape: tuple[int, ...], batch: int) -> Contender:
    """No noise and no votes, with weights and images in the faster format, channels last."""
    module = copy.deepcopy(module).to(memory_format=torch.channels_last)
    x = torch.rand(batch, *shape, device=DEVICE).contiguous(memory_format=torch.channels_last)

    @torch.inference_mode()
    def run(n: int) -> int:
        for _ in range(calls := -(-n // batch)):
            logits = module(x)
        logits.cpu()
        return calls * batch

    return run


def ours(module: torch.nn.Module, shape: tuple[int, ...]) -> Contender:
    """A whole call of `certify`, at its default batch size."""
    model, x = sj.from_torch(module), np.random.default_rng(0).random((1, *shape), np.float32)

    def run(n: int) -> int:
        options = {"num_samples": n - SELECTION, "num_selection_samples": SELECTION}
        jax.block_until_ready(
            sj.certify(jax.random.key(0), model, x, sj.Gaussian(SIGMA), **options)
        )
        return n

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--compiled", action="store_true", help="also with torch.compile")
    parser.add_argument("--samples", type=int, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    make, shape, sizes, n = CASES[arguments.case]
    module, n = make().to(DEVICE).eval(), arguments.samples or n

    contenders = {"from_torch": ours(module, shape)}
    for name, rival in {"plain loop": plain_loop, "forward pass": forward_pass}.items():
        at = functools.partial(rival, module, shape)
        contenders[name] = at(batch := fastest(at, sizes, 4 * max(sizes)))
    pairs = [("from_torch", "forward pass"), ("from_torch", "plain loop")]
    if arguments.compiled:
        contenders["compiled from_torch"] = ours(torch.compile(module, dynamic=False), shape)
        contenders["compiled loop"] = plain_loop(copy.deepcopy(module), shape, batch, compiled=True)
        pairs.append(("compiled from_torch", "compiled loop"))
    for run in contenders.values():
        run(n)
    rates = interleave(contenders, n, arguments.rounds)

    print_hardware()
    rows = [(a, b, spread(rates[b], ".0f"), spread(rates[a] / rates[b])) for a, b in pairs]
    print_table(["smoothjax", "PyTorch", "Its samples a second", "Our speed over its"], rows)


if __name__ == "__main__":
    main()
