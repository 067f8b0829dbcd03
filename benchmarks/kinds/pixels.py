"""How many pixels of a Fashion-MNIST image may be replaced by anything."""

import numpy as np
from flax import nnx

import smoothjax as sj
from benchmarks import fashion, kinds, timing

MEAN, STD = 0.29, 0.15  # Of the pixels, and a scale for images that are mostly hidden.
NOISE = sj.Ablation(0.05, fill=MEAN)
PIXELS = np.array([1, 3, 5, 8])


def network() -> nnx.Module:
    """Its scaling turns a hidden pixel into 0."""
    return sj.models.MLP((28, 28, 1), 10, mean=MEAN, std=STD, rngs=nnx.Rngs(0))


def main() -> None:
    options = fashion.parser(__doc__).parse_args()
    data, path = sj.datasets.fashion_mnist(folder=options.data_dir), options.results / "pixels"
    model = kinds.trained(
        path.with_suffix(".safetensors"),
        network(),
        data.train,
        NOISE,
        epochs=30,
        num_samples=2,
        learning_rate=2e-3,
    )
    run = sj.certify_dataset(
        kinds.KEY,
        model,
        *data.test,
        NOISE,
        path=path.with_suffix(".tsv"),
        every=10,
        num_samples=10_000,
        stop=sj.StopAtRadii(PIXELS),
    )
    shares = (f"{100 * share:.1f}" for share in run.certified_accuracy(PIXELS))
    timing.print_table(["Replaced pixels", *map(str, PIXELS)], [["Certified accuracy", *shares]])


if __name__ == "__main__":
    main()
