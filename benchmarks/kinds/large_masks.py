"""The peak memory of the whole process while it certifies 1024x2048 pixels with 19 classes."""

import resource

import jax
import numpy as np

import smoothjax as sj
from benchmarks import timing
from benchmarks.kinds import KEY


def main() -> None:
    random = np.random.default_rng(0)
    image, kernel = random.random((1, 1024, 2048, 3), "f"), random.standard_normal((3, 19), "f")
    model, rows = jax.tree_util.Partial(lambda kernel, x: x @ kernel, kernel), []
    for n in (80, 240):
        result = sj.certify_segmentation(
            KEY, model, image, sj.Gaussian(0.1), radius=0.05, num_samples=n
        )
        certified = float((result.prediction >= 0).mean())
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB.
        rows.append([n, f"{certified:.1%}", f"{peak / 1e9:.2f}"])
    timing.print_table(["Samples", "Certified pixels", "Peak so far, GB"], rows)


if __name__ == "__main__":
    main()
