"""The shipped models beside the published ones, on the same test images."""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import smoothjax as sj
from benchmarks import fashion

NAMES = ["cifar10-1.0", "cifar10-0.5", "fashion-mnist-0.5"]
PUBLISHED = {"cat-rs": "CAT-RS", "smoothadv": "SmoothAdv", "macer": "MACER", "gaussian": "Gaussian"}


def main() -> None:
    parser = fashion.parser(__doc__, published=True)
    parser.add_argument("--cifar10-dir", help="a folder with CIFAR-10; by default it is fetched")
    parser.add_argument("--names", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--every", type=int, default=10, help="certify every k-th test image")
    parser.add_argument("--within", type=float, default=0.05, help="of `StopWithin`, in sigmas")
    options = parser.parse_args()
    figure = plt.figure(figsize=(3.8 * len(options.names), 3.2), layout="constrained")
    for number, name in enumerate(options.names, 1):
        saved, (data, sigma) = sj.models.pretrained(name), name.rsplit("-", 1)
        if data == "cifar10":
            test = sj.datasets.cifar10(folder=options.cifar10_dir).test
        else:
            test = sj.datasets.fashion_mnist(folder=options.data_dir).test
        ours = sj.certify_dataset(
            jax.random.key(0), saved.model, *test, saved.noise, every=options.every,
            stop=sj.StopWithin(options.within * float(sigma)), share_noise=True,
            path=options.results / f"{name}-{options.every}-{options.within}.tsv",
        )  # fmt: skip
        runs = {"smoothjax": ours}
        for stem, title in PUBLISHED.items():
            log = Path(options.published, data, f"{stem}-{sigma}.tsv")
            runs[title] = sj.read_run(log).select(ours.index)
        radii = float(sigma) * np.arange(4)
        print(name, sj.report(runs, radii=radii, baseline="CAT-RS", intervals=False), sep="\n")
        ax = figure.add_subplot(1, len(options.names), number)
        sj.plot.certified_accuracy(runs, ax=ax).set_title(name)
    figure.savefig(options.results / "shipped.png", dpi=130)


if __name__ == "__main__":
    main()
