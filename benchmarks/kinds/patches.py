"""Patch certificates on Fashion-MNIST, and their speed beside ART's derandomized smoothing."""

import jax
import numpy as np
from flax import nnx

import smoothjax as sj
from benchmarks import fashion, kinds, timing
from benchmarks.kinds.pixels import MEAN, STD, network

BAND, FILL, SIZES = 2, MEAN, np.array([0, 2, 5, 8])


def art(model: nnx.Module, images: np.ndarray, labels: np.ndarray, batch: int) -> timing.Contender:
    """The same weights in PyTorch. Each call checks that ART finds the votes that we find."""
    import torch
    from art.estimators.certification.derandomized_smoothing import PyTorchDeRandomizedSmoothing

    from benchmarks import torch_models

    class Twin(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.mlp = torch_models.mlp().requires_grad_(False)
            for ours, theirs in zip(model.layers, self.mlp[::2], strict=True):
                theirs.weight.copy_(torch.tensor(np.array(ours.kernel[...]).T))
                theirs.bias.copy_(torch.tensor(np.array(ours.bias[...])))

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            """ART passes x and 1 - x, both 0 where hidden. A hard softmax picks the top class."""
            logits = self.mlp(torch.lerp(x[:, 0], -x[:, 1], MEAN).div_(STD).flatten(1))
            return logits.mul_(1e6)

    smoothed = PyTorchDeRandomizedSmoothing(
        model=Twin(), loss=torch.nn.CrossEntropyLoss(), input_shape=(1, 28, 28), nb_classes=10,
        algorithm="levine2020", ablation_type="column", ablation_size=BAND, threshold=0.5,
        logits=True,
    )  # fmt: skip
    first = np.ascontiguousarray(images.transpose(0, 3, 1, 2))
    expected = np.asarray(sj.certify_patch(model, images, band=BAND, fill=FILL).counts)

    def run(n: int) -> int:
        counts = smoothed.predict(first[:n], batch_size=batch)
        smoothed.ablator.certify(counts, 5, labels[:n])
        if np.mean(counts != expected[:n]) > 1e-3:
            raise SystemExit("ART's votes differ from ours.")
        return n

    return run


def speed(model: nnx.Module, images: np.ndarray, labels: np.ndarray) -> None:
    def ours(n: int) -> int:
        jax.block_until_ready(sj.certify_patch(model, images[:n], band=BAND, fill=FILL))
        return n

    batch = timing.fastest(lambda size: art(model, images, labels, size), [128, 512, 2000], 2000)
    contenders = {"ours": ours, "art": art(model, images, labels, batch)}
    ours(len(images))
    rates = timing.interleave(contenders, len(images), rounds=5)
    row = [*(timing.spread(rate, ".0f") for rate in rates.values())]
    row.append(timing.spread(rates["ours"] / rates["art"]))
    timing.print_table(["Images a second", f"ART, in batches of {batch}", "Ratio"], [row])


def main() -> None:
    parser = fashion.parser(__doc__)
    parser.add_argument("--art", action="store_true", help="time it beside ART too")
    options = parser.parse_args()
    data, noise = sj.datasets.fashion_mnist(folder=options.data_dir), sj.Bands(BAND, fill=FILL)
    model = kinds.trained(
        options.results / "patches.safetensors", network(), data.train, noise, epochs=30,
        num_samples=2, learning_rate=2e-3,
    )  # fmt: skip
    run = sj.certify_dataset(kinds.KEY, model, *data.test, noise)
    shares = (f"{100 * share:.1f}" for share in run.certified_accuracy(SIZES))
    timing.print_table(["Side of the patch", *map(str, SIZES)], [["Certified accuracy", *shares]])
    if options.art:
        timing.print_hardware()
        speed(model, data.test.inputs[:2000], data.test.labels[:2000])


if __name__ == "__main__":
    main()
