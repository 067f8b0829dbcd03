"""One training and its certification, kept in a results folder so that neither is done twice.

A file's name holds a digest of all its settings, so a changed setting never meets old results.
Training resumes from its last epoch, and certification from its last row.
"""

import argparse
import dataclasses
import functools
import hashlib
import json
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from scipy import special

import smoothjax as sj
from benchmarks import fashion
from benchmarks.training import radius
from benchmarks.training.cifar_network import SIZES, CifarNet, Mirrored
from benchmarks.training.methods import METHODS, Settings
from benchmarks.training.muon import muon
from benchmarks.training.pooled import PooledMLP, pool
from smoothjax._files.atomic import write_atomically

# A batch whose size is a power of two is slower, as the rows of its matrices share cache sets.
_MUON = {"batch": 250, "learning_rate": 1e-2, "weight_decay": 0.03, "average": None}
# What all methods share on a data set, unless they tune it.
COMMON: dict[str, Settings] = {
    "digits": _MUON | {"batch": 32, "network": "mlp"},
    "fashion-mnist": _MUON | {"network": "pooled", "batch": 500},
    "cifar10": _MUON | {"network": "pooled", "padding": 1, "batch": 500, "learning_rate": 2e-2},
}
_HELD_OUT = {"digits": 360, "fashion-mnist": 2000, "cifar10": 2000}  # The last training images.
_TINY = 64
# An image's shape, the side of the squares that `PooledMLP` pools, and the mean of the pixels.
_POOLED = {"fashion-mnist": ((28, 28, 1), 2, 0.29), "cifar10": ((32, 32, 3), 4, 0.47)}


def parser(description: str, published: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    if published:
        parser.add_argument("published", type=Path, help="the folder of published logs")
    for name in ("cifar10", "fashion-mnist"):
        parser.add_argument(f"--{name}-dir", help=f"a folder with {name}; by default it is fetched")
    parser.add_argument(
        "--results", type=Path, default=Path("results"), help="finished parts are kept here"
    )
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), default="float32",
        help="of Muon and the CIFAR-10 networks; bfloat16 is faster only on hardware made for it",
    )  # fmt: skip
    parser.add_argument(
        "--tiny", action="store_true", help="try the command on a few images, in a folder apart"
    )
    return parser


@dataclasses.dataclass(frozen=True)
class Trial:
    """A model to train.

    Attributes:
        budget: The passes of each training image through the network, those of attacks included.
        changes: The settings that differ from those at which the method starts.
        final: Whether it trains on all training images, and is certified on the test images.
            Otherwise the last training images are held out, and it is certified on those.
    """

    data: str
    sigma: float
    method: str
    budget: int
    changes: Settings = dataclasses.field(default_factory=dict)
    seed: int = 0
    final: bool = False

    @property
    def settings(self) -> Settings:
        return COMMON[self.data] | METHODS[self.method].start | self.changes

    def but(self, **changes: Any) -> "Trial":
        return dataclasses.replace(self, **changes)


class Lab:
    """Runs trials, or finds them done."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.tiny = options, options.tiny
        self.folder = options.results / ("tiny" if self.tiny else "training")
        self._data: dict[str, sj.datasets.Dataset] = {}

    def certify(self, trial: Trial, name: str, mirror: bool = False, **options: Any) -> sj.Run:
        """Certifies every tenth test image, or all of the digits or of the held-out images.

        Wrong answers would take half of the samples. So a few separate samples first find the
        images whose label is far from a majority, and those count as abstentions.
        """
        options = {"share_noise": True, "progress": False} | options
        if self.tiny:
            options["num_samples"] = 200
        model, (inputs, labels) = self.model(trial), self._splits(trial)[1]
        model = Mirrored(model) if mirror else model
        index = np.arange(0, len(labels), 10 if trial.final and trial.data != "digits" else 1)
        inputs = np.asarray(_pooled(trial, inputs))
        noise, (pilot_key, key) = sj.Gaussian(trial.sigma), map(jax.random.key, (999, 1000))
        if not (chosen := self._path(trial, f"-{name}-chosen.npy")).exists():
            votes = sj.sample_counts(
                pilot_key, model, inputs[index], noise, num_samples=100, share_noise=True
            )
            np.save(chosen, np.asarray(votes)[np.arange(len(index)), labels[index]] >= 30)
        hopeful = np.load(chosen)
        run = sj.certify_dataset(
            key, model, inputs, labels, noise, path=self._path(trial, f"-{name}.tsv"),
            indices=index[hopeful], **options,
        )  # fmt: skip
        prediction, radii = np.full(len(index), sj.ABSTAIN), np.zeros(len(index))
        prediction[hopeful], radii[hopeful] = run.prediction, run.radius
        return sj.Run(
            name=trial.method, index=index, label=labels[index], prediction=prediction,
            radius=radii, time=np.zeros(len(index)), noise=noise,
        )  # fmt: skip

    def estimate(self, trial: Trial) -> np.ndarray:
        """Each radius from the label's share of the votes. It is no bound, and flatters.

        That takes a sixth of the samples of a certificate. Only a share near 1 needs many.
        """
        if not (path := self._path(trial, "-estimate.npy")).exists():
            model, (inputs, labels) = self.model(trial), self._splits(trial)[1]
            inputs = np.asarray(_pooled(trial, inputs))
            share, rows = np.zeros(len(labels)), np.arange(len(labels))
            for n in (200, 4000):
                votes = sj.sample_counts(
                    jax.random.key(n), model, inputs[rows], sj.Gaussian(trial.sigma),
                    num_samples=n, share_noise=True, progress=False,
                )  # fmt: skip
                right = np.asarray(votes)[np.arange(len(rows)), labels[rows]]
                share[rows] = (right + 0.5) / (n + 1)
                if not len(rows := np.flatnonzero(share > 0.97)):
                    break
            np.save(path, trial.sigma * special.ndtri(np.maximum(share, 0.5)))
        return np.load(path)

    def model(self, trial: Trial) -> nnx.Module:
        network, path = _network(trial, self.options.dtype), self._path(trial, ".safetensors")
        if not path.exists():
            sj.models.save(path, self._train(trial, network), sj.Gaussian(trial.sigma))
            self._path(trial, ".state").unlink()
        return sj.models.load(path, model=network).model

    def cost(self, trial: Trial) -> dict[str, float]:
        """The seconds that training took, on the clock and on all cores together."""
        path = self._path(trial, ".json")
        return json.loads(path.read_text())["seconds"] if path.exists() else {"wall": 0, "cpu": 0}

    def keep(self, name: str, text: str) -> None:
        """Prints a table, and writes it to the results folder."""
        print(text, end="\n\n", flush=True)
        write_atomically(self.folder / name, f"{text}\n".encode())

    def _train(self, trial: Trial, network: nnx.Module) -> nnx.Module:
        s, (inputs, labels) = trial.settings, self._splits(trial)[0]
        options, passes = METHODS[trial.method].build(trial.sigma, s)
        if s.get("teacher"):  # Its training is free, which favours the method that uses it.
            teacher = self.model(trial.but(method="gaussian", changes={}, seed=0))
            options["loss"] = functools.partial(options["loss"], teacher=teacher)
        epochs = 2 if self.tiny else max(round(trial.budget / passes), 1)
        batch = _TINY // 2 if self.tiny else s["batch"]
        steps, peak = epochs * (len(labels) // batch), s["learning_rate"]
        rate = optax.warmup_cosine_decay_schedule(peak / 10, peak, steps // 20, steps)
        before, wall, cpu = self.cost(trial), time.perf_counter(), time.process_time()

        def record(_: nnx.Module, metrics: dict[str, float]) -> None:
            seconds = {
                "wall": before["wall"] + time.perf_counter() - wall,
                "cpu": before["cpu"] + time.process_time() - cpu,
            }
            note = vars(trial) | {"settings": s, "seconds": seconds, "last epoch": metrics}
            write_atomically(self._path(trial, ".json"), json.dumps(note, indent=1).encode())

        print(f"Training {self._path(trial, '')} for {epochs} epochs: {trial.changes}", flush=True)
        return sj.fit(
            jax.random.key(trial.seed), network, inputs, labels, sj.Gaussian(trial.sigma),
            epochs=epochs, batch_size=batch, num_samples=s["copies"], average=s["average"],
            optimizer=muon(rate, s["weight_decay"], self.options.dtype),
            augment=_augment(trial), state_path=self._path(trial, ".state"), on_epoch=record,
            progress=False, **options,
        )  # fmt: skip

    def _splits(self, trial: Trial) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """What to train on, and what to certify. Only a final trial sees a test image."""
        if trial.data not in self._data:
            name = trial.data.replace("-", "_")
            folder = {} if name == "digits" else {"folder": getattr(self.options, f"{name}_dir")}
            self._data[trial.data] = getattr(sj.datasets, name)(**folder)
        data, cut = self._data[trial.data], -_HELD_OUT[trial.data]
        train = [part if trial.final else part[:cut] for part in data.train]
        judged = list(data.test) if trial.final else [part[cut:] for part in data.train]
        size = _TINY if self.tiny else None
        return [part[:size] for part in train], [part[:size] for part in judged]

    def _path(self, trial: Trial, ending: str) -> Path:
        text = json.dumps([trial.budget, trial.settings, self.options.dtype], sort_keys=True)
        digest = hashlib.sha256(text.encode()).hexdigest()[:10]
        name = f"{trial.method}-{digest}-{'test' if trial.final else 'validation'}-{trial.seed}"
        return self.folder / f"{trial.data}-{trial.sigma:g}" / (name + ending)


def _network(trial: Trial, dtype: str) -> nnx.Module:
    name, sigma, rngs = trial.settings["network"], trial.sigma, nnx.Rngs(trial.seed)
    if name == "mlp":
        return sj.models.MLP((8, 8, 1), 10, hidden=(128,), mean=0.3, std=0.45, rngs=rngs)
    if name == "pooled":
        return PooledMLP(*_POOLED[trial.data], sigma, rngs)
    if name in ("bandnet", "convnet"):
        kind = sj.models.BandNet if name == "bandnet" else sj.models.ConvNet
        return kind((28, 28, 1), 10, **fashion.scaling(sigma), rngs=rngs)
    if name == "resnet110":
        std = float(np.hypot(0.25, sigma))
        return sj.models.ResNet(110, 10, mean=0.47, std=std, dtype=dtype, rngs=rngs)
    return CifarNet(sigma, **SIZES[name], dtype=dtype, rngs=rngs)


def _pooled(trial: Trial, images: jax.Array) -> jax.Array:
    """The images as the network would first pool them. Its votes keep their distribution."""
    if (name := trial.settings["network"]) == "pooled":
        return pool(images, _POOLED[trial.data][1])
    return pool(images, 2) if name in SIZES else images


def _augment(trial: Trial) -> Any:
    if trial.data == "digits":
        return None
    crop = functools.partial(sj.crop_and_flip, padding=trial.settings.get("padding"))
    move = crop if trial.data == "cifar10" else radius.jitter
    return lambda *batch: _pooled(trial, move(*batch))
