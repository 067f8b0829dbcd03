"""The time of the radius with its gradient, over that of the radius alone."""

import jax
import numpy as np
from flax import nnx

import smoothjax as sj
from benchmarks import timing


def ratios(model: nnx.Module, x: np.ndarray, num_samples: int) -> np.ndarray:
    def radii(x: jax.Array, sigma: float) -> tuple[jax.Array, jax.Array]:
        cert = sj.certify(jax.random.key(0), model, x, sj.Gaussian(sigma), num_samples=num_samples)
        return cert.radius.sum(), cert.count

    plain, both = jax.jit(radii), jax.jit(jax.value_and_grad(radii, (0, 1), has_aux=True))
    # Unanimous and abstaining inputs are not run again, so they would flatter.
    counts = plain(x, 0.5)[1] / num_samples
    x = np.resize(x[(counts > 0.6) & (counts < 1)], x.shape)
    times = [[timing.seconds(lambda f=f: f(x, 0.5)) for f in (plain, both)] for _ in range(6)]
    alone, together = np.array(times)[1:].T
    return together / alone


def main() -> None:
    random = np.random.default_rng(0)
    cases = {
        "MLP 784-256-256-2": (sj.models.MLP(784, 2, rngs=nnx.Rngs(0)), (784,), 4000),
        "FastNet": (sj.models.pretrained("cifar10-0.5").model.models[0], (32, 32, 3), 2000),
    }
    timing.print_hardware()
    rows = [
        [name, timing.spread(ratios(model, random.random((8, *shape), np.float32), n))]
        for name, (model, shape, n) in cases.items()
    ]
    timing.print_table(["Model", "With the gradient, over without"], rows)


if __name__ == "__main__":
    main()
