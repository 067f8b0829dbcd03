"""What the choice of a target radius trades, on the digits at sigma = 0.25."""

import jax

import smoothjax as sj

METHODS = {
    "Gaussian augmentation": {"loss": sj.gaussian_loss},
    "A target of 0.06": {"target_radius": 0.06},
    "A target of 0.25": {"target_radius": 0.25},
    "No target": {},
    "A target of 0.625": {"target_radius": 0.625},
}


def main() -> None:
    data, noise, key, runs = sj.datasets.digits(), sj.Gaussian(0.25), jax.random.key(0), {}
    for name, options in METHODS.items():
        model = sj.train(key, *data.train, noise, epochs=60, progress=False, **options)
        runs[name] = sj.certify_dataset(
            key, model, *data.test, noise, num_samples=10_000, share_noise=True, progress=False
        )
    print(sj.report(runs, radii=[0, 0.25, 0.5, 0.625], intervals=False, format="markdown"))


if __name__ == "__main__":
    main()
