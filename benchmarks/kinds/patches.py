"""Patch certificates on Fashion-MNIST."""

import numpy as np

import smoothjax as sj
from benchmarks import fashion, kinds, timing
from benchmarks.kinds.pixels import MEAN, network

BAND, FILL, SIZES = 2, MEAN, np.array([0, 2, 5, 8])


def main() -> None:
    options = fashion.parser(__doc__).parse_args()
    data, noise = sj.datasets.fashion_mnist(folder=options.data_dir), sj.Bands(BAND, fill=FILL)
    model = kinds.trained(
        options.results / "patches.safetensors",
        network(),
        data.train,
        noise,
        epochs=30,
        num_samples=2,
        learning_rate=2e-3,
    )
    run = sj.certify_dataset(kinds.KEY, model, *data.test, noise)
    shares = (f"{100 * share:.1f}" for share in run.certified_accuracy(SIZES))
    timing.print_table(["Side of the patch", *map(str, SIZES)], [["Certified accuracy", *shares]])


if __name__ == "__main__":
    main()
