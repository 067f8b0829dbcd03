"""The shipped models beside the published ones, on all the test images."""

import argparse
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import smoothjax as sj
from benchmarks import fashion

SETTINGS = ["cifar10-0.25", "cifar10-0.5", "cifar10-1.0", "fashion-mnist-0.5"]
PUBLISHED = {"cat-rs": "CAT-RS", "smoothadv": "SmoothAdv", "macer": "MACER", "gaussian": "Gaussian"}


def estimated(name: str, options: argparse.Namespace) -> sj.Estimate:
    """Of a shipped model. Its log is resumed, or refined if the budget is larger."""
    if name.startswith("cifar10"):
        data = sj.datasets.cifar10(folder=options.cifar10_dir)
    else:
        data = sj.datasets.fashion_mnist(folder=options.data_dir)
    saved = sj.models.pretrained(name, dtype=options.dtype)
    log = options.results / f"{name}.tsv"
    key = jax.random.key(0)
    return sj.estimate(key, saved.model, *data.test, saved.noise, budget=options.budget, path=log)


def main() -> None:
    parser = fashion.parser(__doc__, published=True)
    parser.add_argument("--cifar10-dir", help="a folder with CIFAR-10; by default it is fetched")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SETTINGS)
    parser.add_argument("--budget", type=int, default=1000, help="samples for each image")
    parser.add_argument("--dtype", default="bfloat16")
    options = parser.parse_args()
    options.results.mkdir(exist_ok=True)

    figure = plt.figure(figsize=(3.4 * len(options.settings), 3.2), layout="constrained")
    for number, setting in enumerate(options.settings, 1):
        data, sigma = setting.rsplit("-", 1)
        names = [f"{setting}-large", setting] if data == "cifar10" else [setting]
        results: dict[str, sj.Run | sj.Estimate] = {
            name: estimated(name, options) for name in names
        }
        for stem, title in PUBLISHED.items():
            log = Path(options.published, data, f"{stem}-{sigma}.tsv")
            results[title] = sj.read_run(log, sigma=float(sigma))
        print(sj.report(results, radii=float(sigma) * np.arange(4), baseline="CAT-RS"))
        ax = figure.add_subplot(1, len(options.settings), number)
        sj.plot.certified_accuracy(results, ax=ax).set_title(setting)
    figure.savefig(options.results / "shipped.png", dpi=110)


if __name__ == "__main__":
    main()
