"""Learning one sigma for each column of a real table, to enlarge the certified volume.

The table is Wisconsin's breast cancer data, which ships with scikit-learn. The baseline scales
its noise to each column's standard deviation. The learned sigma starts from there, and keeps the
same geometric mean. Each half of the rows is certified by what was learned on the other.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_breast_cancer

import smoothjax as sj
from benchmarks import timing

STEPS, LEVELS = 600, (0.5, 1.0, 2.0)  # Levels are in standard deviations of the columns.
OPTIMIZER = optax.adam(optax.cosine_decay_schedule(1e-2, STEPS))


def noise_of(log_shape: jax.Array, scale: jax.Array) -> sj.Gaussian:
    return sj.Gaussian(scale * jnp.exp(log_shape - log_shape.mean()))


@jax.jit
def train(key, model, x, y, scale, freedom):
    """`freedom` is 0 to keep the shape of the noise, and 1 to learn it."""

    def loss(parameters, key):
        model, log_shape = parameters
        noise = noise_of(freedom * log_shape, scale)
        logits = sj.noisy_logits(key, model, x, noise, num_samples=4)
        return sj.soft_radius_loss(logits, y, noise).mean()

    def step(carry, key):
        parameters, moments = carry
        updates, moments = OPTIMIZER.update(jax.grad(loss)(parameters, key), moments)
        return (optax.apply_updates(parameters, updates), moments), None

    start = (model, jnp.zeros_like(scale))
    (model, log_shape), _ = jax.lax.scan(
        step, (start, OPTIMIZER.init(start)), jax.random.split(key, STEPS)
    )[0]
    return model, noise_of(log_shape, scale)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    x, y = load_breast_cancer(return_X_y=True)
    x, key, rows = x.astype(np.float32), jax.random.key(0), []
    for level in LEVELS:
        for name, freedom in [("scaled to the columns", 0.0), ("learned", 1.0)]:
            sizes = np.zeros(len(y))
            for half in (np.arange(len(y)) % 2 == parity for parity in (0, 1)):
                mean, std = x[half].mean(0), x[half].std(0)
                model = sj.models.MLP(30, 2, hidden=(16,), mean=mean, std=std, rngs=nnx.Rngs(0))
                model, noise = train(key, model, x[half], y[half], level * std, freedom)
                cert = sj.certify(key, model, x[~half], noise, num_samples=10_000)
                semi_axes = cert.radius / noise.sigma.min() * level  # Their geometric mean.
                sizes[~half] = np.where(cert.prediction == y[~half], semi_axes, 0)
            rows.append([level, name, f"{100 * np.mean(sizes > 0):.1f}", f"{sizes.mean():.2f}"])
    timing.print_table(["Noise level", "Sigma", "Accuracy", "Mean semi-axis"], rows)


if __name__ == "__main__":
    main()
