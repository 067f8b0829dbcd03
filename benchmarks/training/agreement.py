"""Two cheaper or safer stand-ins against the certified radius, on the model of `radius`.

They are the soft radius, and the radius under `QuantizedGaussian`.
"""

import jax
import numpy as np
from scipy import stats

import smoothjax as sj
from benchmarks import fashion, timing


def soft_radii(model, noise: sj.Noise, images: np.ndarray, labels: np.ndarray, copies: int):
    def one(key: jax.Array, image: jax.Array, label: jax.Array) -> jax.Array:
        logits = sj.noisy_logits(key, model, image[None], noise, num_samples=copies)
        return sj.soft_radius(logits, label[None], noise)[0]

    keys = jax.random.split(jax.random.key(1), len(labels))
    return np.asarray(jax.lax.map(lambda row: one(*row), (keys, images, labels)))


def main() -> None:
    parser = fashion.parser(__doc__)
    parser.add_argument("--every", type=int, default=100, help="for QuantizedGaussian")
    options = parser.parse_args()
    test = sj.datasets.fashion_mnist(folder=options.data_dir).test
    checkpoint = sj.models.load(options.results / "fashion-0.5.safetensors")
    run = sj.read_run(options.results / "fashion-0.5.tsv")

    certified, rows = fashion.earned(run), []
    below = (certified > 0) & (run.count < run.num_samples)  # Neither floor nor ceiling.
    for copies in (2, 4, 16, 4096):
        soft = soft_radii(checkpoint.model, checkpoint.noise, *(a[run.index] for a in test), copies)
        soft = soft.clip(0, run.settings["ceiling"])
        ranks = (stats.spearmanr(soft[part], certified[part])[0] for part in (..., below))
        errors = (soft - certified)[below] / checkpoint.noise.sigma
        figures = (f"{errors.mean():+.2f}", f"{errors.std():.2f}")
        rows.append([copies, *(f"{rank:.2f}" for rank in ranks), *figures])
    header = ["Copies", "Rank correlation", "The same, without the extremes"]
    header += ["Bias, sigmas", "Spread, sigmas"]
    timing.print_table(header, rows)

    quantized = sj.certify_dataset(
        jax.random.key(0), checkpoint.model, *test, sj.QuantizedGaussian(0.5),
        path=options.results / "fashion-quantized.tsv", every=options.every, share_noise=True,
    )  # fmt: skip
    plain = run.select(quantized.index)
    change = 100 * (fashion.earned(quantized) - fashion.earned(plain)) / plain.average_radius()
    print(f"QuantizedGaussian changes the ACR of {len(plain)} images by {fashion.paired(change)} %")


if __name__ == "__main__":
    main()
