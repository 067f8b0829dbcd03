"""The training methods that the benchmarks compare, and the settings that each may try."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import smoothjax as sj
from benchmarks.training.losses import fixed_shift, no_handicap

Settings = dict[str, Any]  # Plain JSON. Lengths are in sigmas.

CONSTANTS = {f.name: f.default for f in dataclasses.fields(sj.Target) if f.name != "radius"}
WHOLE_CURVE = [0, 3.8]  # 100,000 samples certify no more.


class Method(NamedTuple):
    """A way to train.

    Attributes:
        build: From sigma and the settings to arguments of `fit`, and the passes of an input
            through the network, forward and back, that a step costs.
        start: The settings at which tuning starts.
        tries: The changes that tuning tries, in order.
    """

    build: Callable[[float, Settings], tuple[dict[str, Any], int]]
    start: Settings
    tries: tuple[Settings, ...] = ()


def _ours(sigma: float, s: Settings) -> tuple[dict[str, Any], int]:
    target = sj.Target([sigma * end for end in s["target"]], **{n: s[n] for n in CONSTANTS})
    return {"target_radius": target, "loss": _loss(s)}, s["copies"] + s["num_samples"]


def _fixed(sigma: float, s: Settings) -> tuple[dict[str, Any], int]:
    shift = functools.partial(fixed_shift, distance=s["distance"])
    return {"attack": shift, "loss": _loss(s)}, s["copies"] + 1


def _smoothadv(sigma: float, s: Settings) -> tuple[dict[str, Any], int]:
    attack = functools.partial(sj.attack, radius=sigma * s["radius"], num_steps=s["steps"])
    options = {"attack": attack, "loss": sj.gaussian_loss, "warmup": s["warmup"]}
    return options, s["copies"] * (1 + s["steps"])


def _catrs(sigma: float, s: Settings) -> tuple[dict[str, Any], int]:
    options = {"radius": sigma * s["radius"], "num_steps": s["steps"], "weight": s["weight"]}
    return {"loss": functools.partial(sj.catrs_loss, **options)}, s["copies"] * (2 + s["steps"])


def _smoothmix(sigma: float, s: Settings) -> tuple[dict[str, Any], int]:
    options = {"step_size": sigma * s["step"], "num_steps": s["steps"], "weight": s["weight"]}
    loss = functools.partial(sj.smoothmix_loss, **options)  # No clip: pooled pixels exceed 1.
    return {"loss": loss}, s["copies"] * (2 + s["steps"])


def _plain(loss: Callable) -> Callable[[float, Settings], tuple[dict[str, Any], int]]:
    def build(sigma: float, s: Settings) -> tuple[dict[str, Any], int]:
        options = {"weight": s["weight"]} if "weight" in s else {}
        return {"loss": functools.partial(loss, **options)}, s["copies"]

    return build


def _loss(s: Settings) -> Callable:
    return no_handicap(consistency_weight=s["consistency"], power=s["power"])


def tries(**values: list) -> tuple[Settings, ...]:
    return tuple({name: value} for name, options in values.items() for value in options)


_LOSS = {"copies": 2, "consistency": 0.7, "power": 0.5}  # What `fit` uses with a target.
_OURS = {"target": WHOLE_CURVE, **CONSTANTS, **_LOSS}
_RATES = {"learning_rate": [1e-2, 4e-2]}

# Every method that is tuned gets the same number of tries.
METHODS = {
    "target": Method(
        _ours,
        _OURS,
        tries(
            slack=[0.1, 1], head_start=[0], rate=[0.12], power=[0.8], consistency=[2], **_RATES
        ),
    ),
    "no-memory": Method(
        _ours,
        _OURS | {"rate": 1},
        tries(
            num_samples=[2], slack=[1], width=[0.6], head_start=[0], power=[0.8],
            consistency=[2], **_RATES,
        ),
    ),
    "fixed-shift": Method(
        _fixed,
        {"distance": 2, **_LOSS},
        tries(distance=[1.5, 2.5, 3], power=[0.8], consistency=[0.3, 2], **_RATES),
    ),
    "cat-rs": Method(
        _catrs,
        {"copies": 2, "radius": 1, "steps": 1, "weight": 1, "teacher": True},
        tries(teacher=[False], copies=[4], radius=[2], steps=[2], weight=[2, 4], **_RATES),
    ),
    "smoothadv": Method(
        _smoothadv,
        {"copies": 2, "radius": 2, "steps": 1, "warmup": 0.1},
        tries(radius=[1, 3], copies=[1, 4], steps=[2], warmup=[0.4], **_RATES),
    ),
    "smoothmix": Method(_smoothmix, {"copies": 2, "step": 2, "steps": 2, "weight": 5}),
    "default": Method(lambda sigma, s: ({}, s["copies"] + 1), {"copies": 2}),
    "gaussian": Method(_plain(sj.gaussian_loss), {"copies": 1}),
    "consistency": Method(_plain(sj.consistency_loss), {"copies": 2, "weight": 5}),
    "macer": Method(_plain(sj.macer_loss), {"copies": 4, "weight": 2}),
}  # fmt: skip
