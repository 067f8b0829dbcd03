"""Our Fashion-MNIST models beside the published ones, at three sigmas.

Training resumes from its last epoch and certification from its last row, so the same command
carries on after an interruption.
"""

import argparse
import functools
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx
from tabulate import tabulate

import smoothjax as sj
from benchmarks import fashion

# Chosen at sigma = 0.5, on `fashion.VALIDATION` while training on the images before it.
BATCH, LEARNING_RATE, WEIGHT_DECAY, JITTER = 256, 1e-2, 0.03, 0.25
SHIFT = functools.partial(sj.boundary_shift, num_samples=1, max_shift=3.0)
LOSS = functools.partial(sj.soft_radius_loss, max_handicap=0, consistency_weight=0.7, power=0.5)
# The network and its epochs. At 0.25, ConvNet did better on the last 10,000 training images.
NETWORKS = {
    0.25: (sj.models.ConvNet, 80),
    0.5: (sj.models.BandNet, 150),
    1.0: (sj.models.BandNet, 150),
}

PUBLISHED = {
    "cat-rs": "CAT-RS",
    "smoothadv": "SmoothAdv",
    "smoothmix": "SmoothMix",
    "consistency": "Consistency",
    "macer": "MACER",
    "gaussian": "Gaussian",
}
RADII = np.array([0, 1, 2, 2.5, 3, 3.5])  # In sigmas.


def jitter(key: jax.Array, images: jax.Array) -> jax.Array:
    """Moves some of the images by one pixel."""
    shares = jnp.array([1 - JITTER] + [JITTER / 4] * 4)
    move = jax.random.choice(key, 5, (len(images), 1, 1, 1), p=shares)
    padded = jnp.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)])
    for number, (top, left) in enumerate([(0, 1), (2, 1), (1, 0), (1, 2)], 1):
        images = jnp.where(move == number, padded[:, top : top + 28, left : left + 28], images)
    return images


def trained(options: argparse.Namespace, train: sj.datasets.Split, sigma: float) -> nnx.Module:
    if not (path := options.results / f"fashion-{sigma}.safetensors").exists():
        network, epochs = NETWORKS[sigma]
        steps, noise, start = epochs * (len(train.labels) // BATCH), sj.Gaussian(sigma), time.time()
        rate = optax.warmup_cosine_decay_schedule(
            LEARNING_RATE / 10, LEARNING_RATE, steps // 20, steps
        )
        model = sj.fit(
            jax.random.key(0),
            network((28, 28, 1), 10, **fashion.scaling(sigma), rngs=nnx.Rngs(0)),
            *train,
            noise,
            epochs=epochs,
            loss=LOSS,
            attack=SHIFT,
            num_samples=2,
            batch_size=BATCH,
            optimizer=optax.contrib.muon(rate, weight_decay=WEIGHT_DECAY),
            augment=jitter,
            state_path=path.with_suffix(".state"),
        )
        sj.models.save(path, model, noise)
        print(f"sigma = {sigma}: trained for {(time.time() - start) / 60:.0f} minutes\n")
    return sj.models.load(path).model


def with_published(
    ours: sj.Run, logs: Path, sigma: float, missing_ok: bool = False
) -> dict[str, sj.Run]:
    """Our run, and those in a folder of published logs, cut to the same images."""
    paths = {name: logs / f"{stem}-{sigma}.tsv" for stem, name in PUBLISHED.items()}
    paths = {name: path for name, path in paths.items() if path.exists() or not missing_ok}
    runs = {name: sj.read_run(path, sigma=sigma) for name, path in paths.items()}
    return {"smoothjax": ours} | {name: run.select(ours.index) for name, run in runs.items()}


def table(runs: dict[str, sj.Run], sigma: float, radii: np.ndarray) -> str:
    ours = runs["smoothjax"]
    rows = [
        [
            name,
            f"{run.average_radius():.3f}",
            "" if run is ours else fashion.paired(fashion.earned(ours) - fashion.earned(run)),
            *(f"{100 * share:.1f}" for share in run.certified_accuracy(radii)),
        ]
        for name, run in runs.items()
    ]
    header = [f"sigma = {sigma}", "ACR", "Our lead", *(f"r={r:g}" for r in radii)]
    return tabulate(rows, header, "github", disable_numparse=True)


def draw(runs: dict[str, sj.Run], title: str, path: Path) -> None:
    _, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    sj.plot.certified_accuracy(runs, ax=left).set_title(title)
    sj.plot.top_probability(runs, ax=right).get_legend().remove()
    for ax in (left, right):
        ax.lines[0].set(linewidth=2.5, zorder=3)
    plt.savefig(path, dpi=150)


def main() -> None:
    parser = fashion.parser(__doc__, published=True)
    parser.add_argument("--sigmas", nargs="+", type=float, choices=NETWORKS, default=list(NETWORKS))
    options = parser.parse_args()
    data = sj.datasets.fashion_mnist(folder=options.data_dir)
    for sigma in options.sigmas:
        ours = sj.certify_dataset(
            jax.random.key(0), trained(options, data.train, sigma), *data.test, sj.Gaussian(sigma),
            path=options.results / f"fashion-{sigma}.tsv", every=10, share_noise=True,
        )  # fmt: skip
        runs = with_published(ours, options.published / "fashion-mnist", sigma)
        print(table(runs, sigma, sigma * RADII), end="\n\n", flush=True)
        draw(runs, f"Fashion-MNIST, sigma = {sigma}", options.results / f"fashion-{sigma}.png")


if __name__ == "__main__":
    main()
