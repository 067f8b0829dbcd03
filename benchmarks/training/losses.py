"""The training methods on one small network and one budget, at sigma = 0.5.

Each method gets four settings to try on the validation images. Its best, by average certified
radius, is then trained with three other seeds and certified on every tenth test image.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from flax import nnx

import smoothjax as sj
from benchmarks import fashion, timing

NOISE, SEEDS, RADII = sj.Gaussian(0.5), (1, 2, 3), [0, 0.5, 1, 1.25, 1.5]
BUDGET = 32  # Passes of each training image through the network, forward and back.


def fixed_shift(key, model, inputs, labels, noise, *, distance: float) -> jax.Array:
    """`boundary_shift` without its guide: every input moves equally far."""

    def total_lead(x: jax.Array) -> jax.Array:
        logits = sj.noisy_logits(key, model, x, noise, num_samples=1)[:, 0]
        own = jax.nn.one_hot(labels, 10, dtype=bool)
        return jnp.sum(logits.sum(-1, where=own) - jnp.where(own, -jnp.inf, logits).max(-1))

    gradient = jax.grad(total_lead)(inputs)
    length = jnp.sqrt(jnp.square(gradient).sum((1, 2, 3), keepdims=True))
    return inputs - distance * noise.sigma * gradient / (length + 1e-20)


def recipe(copies: int, loss: Any, attack: Any = None, attack_passes: int = 0) -> dict[str, Any]:
    epochs = round(BUDGET / (copies + attack_passes))
    return {"num_samples": copies, "loss": loss, "attack": attack, "epochs": epochs}


def smoothadv(radius: float, steps: int) -> dict[str, Any]:
    attack = functools.partial(sj.attack, radius=radius, num_steps=steps)
    return recipe(2, sj.gaussian_loss, attack, 2 * steps)


def consistency(copies: int, weight: float) -> dict[str, Any]:
    return recipe(copies, functools.partial(sj.consistency_loss, weight=weight))


def macer(copies: int, weight: float) -> dict[str, Any]:
    return recipe(copies, functools.partial(sj.macer_loss, weight=weight))


def no_handicap(**settings: float) -> Callable:
    return functools.partial(sj.soft_radius_loss, max_handicap=0, **settings)


def unguided(distance: float) -> dict[str, Any]:
    loss = no_handicap(consistency_weight=0.7, power=0.8)
    return recipe(2, loss, functools.partial(fixed_shift, distance=distance), 1)


# Ours were tuned before they became the defaults, and are not tuned again.
METHODS = {
    "fit's default": {"m=2": recipe(2, None, "auto", 1)},
    "soft_radius_loss": {"m=4": recipe(4, sj.soft_radius_loss)},
    "Gaussian": {f"m={m}": recipe(m, sj.gaussian_loss) for m in (1, 2, 4, 8)},
    "MACER": {f"m={m} lambda={w}": macer(m, w) for m, w in [(4, 2), (4, 6), (8, 6), (16, 12)]},
    "Consistency": {
        f"m={m} lambda={w}": consistency(m, w) for m, w in [(2, 5), (2, 10), (4, 10), (4, 20)]
    },
    "SmoothAdv": {
        f"eps={r} steps={s}": smoothadv(r, s) for r, s in [(0.5, 1), (1, 1), (1.5, 1), (1, 2)]
    },
    "default with a fixed shift": {f"shift={d}": unguided(d) for d in (0.5, 1, 1.5, 2)},
    "soft_radius_loss with no handicap": {"m=4": recipe(4, no_handicap())},
}


def evaluate(
    options: argparse.Namespace, data: Any, method: str, setting: str, seed: int
) -> sj.Run:
    """Seed 0 is scored on the validation images, and the others on the test images."""
    path = options.results / "losses" / f"{method}, {setting}, {seed}.safetensors"
    key, train = jax.random.key(seed), [part[: fashion.VALIDATION.start] for part in data.train]
    if not path.exists():
        model = sj.models.BandNet(
            (28, 28, 1), 10, features=32, hidden=(128,), **fashion.scaling(0.5), rngs=nnx.Rngs(seed)
        )
        model = sj.fit(key, model, *train, NOISE, **METHODS[method][setting], progress=False)
        sj.models.save(path, model, NOISE)
    held_out = data.test if seed else [part[fashion.VALIDATION] for part in data.train]
    return sj.certify_dataset(
        key,
        sj.models.load(path).model,
        *held_out,
        NOISE,
        path=path.with_suffix(".tsv"),
        every=10 if seed else 4,
        num_samples=10_000,
        share_noise=True,
        progress=False,
    )


def tune(run: Callable[..., sj.Run], method: str) -> str:
    if len(METHODS[method]) == 1:
        return next(iter(METHODS[method]))
    scores = {setting: run(method, setting, 0).average_radius() for setting in METHODS[method]}
    print(
        f"{method}, validation:", "; ".join(f"{s}: {v:.3f}" for s, v in scores.items()), flush=True
    )
    return max(scores, key=scores.__getitem__)


def main() -> None:
    parser = fashion.parser(__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()
    run = functools.partial(evaluate, options, sj.datasets.fashion_mnist(folder=options.data_dir))
    rows, earned, (_, ax) = [], {}, plt.subplots(figsize=(6.5, 4.2), layout="constrained")
    pooled = {}
    for method in options.methods:
        setting = tune(run, method)
        runs = [run(method, setting, seed) for seed in SEEDS]
        pooled[method] = pool(runs)
        earned[method] = np.mean([fashion.earned(one) for one in runs], axis=0)
        rows.append(
            [
                f"{method} ({setting})",
                timing.spread(np.array([one.average_radius() for one in runs]), ".3f"),
                fashion.paired(earned[method] - earned[options.methods[0]]),
                *(f"{100 * share:.1f}" for share in pooled[method].certified_accuracy(RADII)),
            ]
        )
    timing.print_table(["Method", "ACR", "Against the first", *(f"r={r}" for r in RADII)], rows)
    for other in ("Consistency", "soft_radius_loss with no handicap"):
        if {"soft_radius_loss", other} <= earned.keys():
            gain = fashion.paired(earned["soft_radius_loss"] - earned[other])
            print(f"soft_radius_loss against {other}: {gain}")
    if {"fit's default", "default with a fixed shift"} <= pooled.keys():
        guided, fixed = (pooled[m].correct for m in ("fit's default", "default with a fixed shift"))
        points = 100 * np.subtract(guided, fixed, dtype=float).reshape(len(SEEDS), -1).mean(0)
        print(f"Guided against fixed shift, points at r=0: {fashion.paired(points, 1)}")
    sj.plot.certified_accuracy(dict(list(pooled.items())[:6]), ax=ax)
    plt.savefig(options.results / "losses.png", dpi=110)


def pool(runs: list[sj.Run]) -> sj.Run:
    """One run with the rows of all, whose curve is their mean."""
    columns = ("index", "label", "prediction", "radius", "time")
    joined = {name: np.concatenate([getattr(run, name) for run in runs]) for name in columns}
    return sj.Run(name="pooled", settings=runs[0].settings, **joined)


if __name__ == "__main__":
    main()
