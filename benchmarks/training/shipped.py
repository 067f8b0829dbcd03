"""The shipped models beside the published ones, on the same test images."""

import argparse
import math

import jax
import matplotlib.pyplot as plt
import numpy as np

import smoothjax as sj
from benchmarks import fashion

# For each data set and sigma. With these, a large model takes under an hour on one core.
BUDGETS = {"cifar10-0.25": 400, "cifar10-0.5": 500, "cifar10-1.0": 500, "fashion-mnist-0.5": 1000}
PUBLISHED = {"cat-rs": "CAT-RS", "smoothadv": "SmoothAdv", "macer": "MACER", "gaussian": "Gaussian"}


def images_of(data: str, options: argparse.Namespace) -> sj.datasets.Split:
    if data == "cifar10":
        return sj.datasets.cifar10(folder=options.cifar10_dir).test
    return sj.datasets.fashion_mnist(folder=options.data_dir).test


def results_of(setting: str, options: argparse.Namespace) -> dict[str, sj.Run | sj.Estimate]:
    """An estimate's log is resumed, or refined if the budget is larger than before."""
    data, sigma = setting.rsplit("-", 1)
    names = [f"{setting}-large", setting] if data == "cifar10" else [setting]
    test = images_of(data, options)
    budget = options.budget or BUDGETS[setting]

    results: dict[str, sj.Run | sj.Estimate] = {}
    for name in names:
        saved = sj.models.pretrained(name, dtype="bfloat16")
        log = options.results / f"{name}.tsv"
        results[name] = sj.estimate(
            jax.random.key(0), saved.model, *test, saved.noise, budget=budget, path=log
        )
    for stem, title in PUBLISHED.items():
        log = options.published / data / f"{stem}-{sigma}.tsv"
        results[title] = sj.read_run(log, sigma=float(sigma))
    return results


def main() -> None:
    parser = fashion.parser(__doc__, published=True)
    add = parser.add_argument
    add("--cifar10-dir", help="a folder with CIFAR-10; by default it is fetched")
    add("--settings", nargs="+", choices=BUDGETS, default=list(BUDGETS))
    add("--budget", type=int, help="samples for each image, on average")
    options = parser.parse_args()
    options.results.mkdir(exist_ok=True)

    rows = math.ceil(len(options.settings) / 2)
    figure = plt.figure(figsize=(13, 3.8 * rows), layout="constrained")
    for number, setting in enumerate(options.settings, 1):
        results = results_of(setting, options)
        sigma = float(setting.rsplit("-", 1)[1])
        print(sj.report(results, radii=sigma * np.arange(4), baseline="CAT-RS"), flush=True)
        ax = figure.add_subplot(rows, 2, number)
        sj.plot.certified_accuracy(results, ax=ax).set_title(setting)
    figure.savefig(options.results / "shipped.png", dpi=90)


if __name__ == "__main__":
    main()
