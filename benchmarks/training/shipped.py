"""The shipped models beside the published ones, on the same test images."""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np

import smoothjax as sj
from benchmarks import fashion

NAMES = ["cifar10-0.25", "cifar10-0.5", "cifar10-1.0", "fashion-mnist-0.5"]
PUBLISHED = {"cat-rs": "CAT-RS", "smoothadv": "SmoothAdv", "macer": "MACER", "gaussian": "Gaussian"}
KEY = jax.random.key(0)


def certified(name: str, options: argparse.Namespace) -> sj.Run:
    load = sj.models.load if options.instead else sj.models.pretrained
    saved = load(options.instead or name, dtype=options.dtype if "cifar" in name else None)
    if "cifar" in name:
        data = sj.datasets.cifar10(folder=options.cifar10_dir)
    else:
        data = sj.datasets.fashion_mnist(folder=options.data_dir)
    log = options.results / f"{name}{'-own' * bool(options.instead)}-{options.every}.tsv"
    return without_stopping(saved.model, data.test, saved.noise, options.every, log)


def without_stopping(
    model: Any, test: sj.datasets.Split, noise: sj.Noise, every: int, log: Path
) -> sj.Run:
    """Certifies at n = 100,000. An image whose candidate is wrong counts as 0, so it gets 100."""
    certify = functools.partial(sj.certify_dataset, KEY, model, *test, noise, share_noise=True)
    first = certify(every=every, num_samples=100)
    right = first.candidate == first.label
    run = certify(indices=first.index[right], path=log)
    print(f"{log.stem}: {run.time.sum() / 60:.0f} minutes, stages {run.stage_shares}")
    prediction, radius = first.prediction.copy(), first.radius.copy()
    prediction[right], radius[right] = run.prediction, run.radius
    rows = {"index": first.index, "label": first.label, "time": first.time}
    return sj.Run(name=log.stem, prediction=prediction, radius=radius, **rows)


def main() -> None:
    parser = fashion.parser(__doc__, published=True)
    parser.add_argument("--cifar10-dir", help="a folder with CIFAR-10; by default it is fetched")
    parser.add_argument("--names", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--every", type=int, default=10, help="certify every k-th test image")
    parser.add_argument("--dtype", default="bfloat16", help="of the CIFAR-10 models")
    parser.add_argument("--instead", help="a checkpoint of yours, for the data of one name")
    options = parser.parse_args()
    options.results.mkdir(exist_ok=True)
    figure = plt.figure(figsize=(3.4 * len(options.names), 3.2), layout="constrained")
    for number, name in enumerate(options.names, 1):
        runs, (data, sigma) = {"smoothjax": certified(name, options)}, name.rsplit("-", 1)
        for stem, title in PUBLISHED.items():
            log = Path(options.published, data, f"{stem}-{sigma}.tsv")
            runs[title] = sj.read_run(log).select(runs["smoothjax"].index)
        radii = float(sigma) * np.arange(4)
        print(sj.report(runs, radii=radii, baseline="CAT-RS", intervals=False))
        ax = figure.add_subplot(1, len(options.names), number)
        sj.plot.certified_accuracy(runs, ax=ax).set_title(name)
    figure.savefig(options.results / "shipped.png", dpi=110)


if __name__ == "__main__":
    main()
