"""Top-3 certificates, and conformal sets under attack, of a shipped model's first stage."""

import argparse
import functools

import jax
import numpy as np
from flax import nnx

import smoothjax as sj
from benchmarks import timing
from benchmarks.kinds import KEY

NOISE, RADII, COVERAGE, REPEATS = sj.Gaussian(0.5), (0.5,), 0.9, 5


def top_k(model: nnx.Module, test: sj.datasets.Split) -> None:
    options = {"every": 20, "num_samples": 1000, "share_noise": True}
    runs = [sj.certify_dataset(KEY, model, *test, NOISE, top_k=k, **options) for k in (None, 3)]
    radii = [0, 0.25, 0.5, 1]
    rows = [
        [r.task or "top-1", *(f"{100 * a:.1f}" for a in r.certified_accuracy(radii))] for r in runs
    ]
    timing.print_table(["Certified accuracy", *(f"r={r}" for r in radii)], rows)


def sets(model: nnx.Module, test: sj.datasets.Split) -> None:
    """Calibrates on 2,000 images, and attacks the next 2,000, with several keys."""
    seen, (x, y) = zip(*(np.split(part[:4000], 2) for part in test), strict=True)
    attack = jax.jit(functools.partial(sj.attack, num_samples=8, num_steps=4))
    parts, rows = np.split(np.arange(len(y)), len(y) // 125), []
    for radius in RADII:
        moved = [attack(jax.random.key(2), model, x[i], y[i], NOISE, radius=radius) for i in parts]
        for name, promised in (("Plain", 0), ("Certified", radius)):
            figures = []
            for key in jax.random.split(KEY, REPEATS):
                options = {"radius": promised, "coverage": COVERAGE}
                calibration = sj.calibrate_sets(key, model, *seen, NOISE, **options)
                found = [sj.predict_sets(key, model, v, calibration) for v in (x, np.vstack(moved))]
                holds = [100 * each[np.arange(len(y)), y].mean() for each in found]
                figures.append([*holds, *(each.sum(1).mean() for each in found)])
            rows.append([radius, name, *(f"{value:.1f}" for value in np.mean(figures, 0))])
    header = ["Coverage, clean", "Coverage, attacked", "Size, clean", "Size, attacked"]
    timing.print_table(["Attack", "Sets", *header], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10-dir", help="a folder with CIFAR-10; by default it is fetched")
    test = sj.datasets.cifar10(folder=parser.parse_args().cifar10_dir).test
    model = sj.models.pretrained("cifar10-0.5").model.models[0]
    top_k(model, test)
    sets(model, test)


if __name__ == "__main__":
    main()
