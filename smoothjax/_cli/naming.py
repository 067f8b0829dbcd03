"""What a name on the command line stands for: a file, a model on a hub, or the user's own code."""

import functools
import importlib
import os
import re
import sys
from pathlib import Path
from typing import Any

import click

from smoothjax._hub.repository import is_hub_name
from smoothjax._program.foreign import refuse_estimator
from smoothjax.models._shipped import SHIPPED

# `weights/net.pt` could be a name on Hugging Face, but with such an ending it is meant as a file.
_FILE_ENDINGS = (".bin", ".ckpt", ".onnx", ".pt", ".pth", ".py", ".safetensors")


def is_factory(name: str) -> bool:
    """Whether it is `module:factory`, and not a path."""
    return bool(re.fullmatch(r"[^:]+:[\w.]+", name)) and not Path(name).exists()


def checkpoint_path(name: str) -> Path:
    """The file of this name if there is one, or else that of a shipped model."""
    return Path(name) if Path(name).is_file() else SHIPPED.get(name, Path(name))


def is_on_hub(name: str) -> bool:
    """Whether --model names a repository of Hugging Face."""
    return "/" in name and is_hub_name(name) and Path(name).suffix not in _FILE_ENDINGS


def check_revision(revision: str | None, model: str | None) -> None:
    """Refuses a --revision that would have no effect."""
    if revision is not None and not is_on_hub(model or ""):
        raise click.UsageError("--revision needs the name of a model on Hugging Face as --model.")


def import_object(option: str, spec: str) -> Any:
    """Finds `module:name`, looking in the working directory first."""
    module, _, name = spec.partition(":")
    sys.path.insert(0, os.getcwd())
    try:
        found = importlib.import_module(module.removesuffix(".py"))
        return functools.reduce(getattr, name.split("."), found)
    except Exception as error:
        raise ValueError(f"{option} {spec} failed: {type(error).__name__}: {error}") from error


def call_factory(option: str, spec: str, product: str) -> Any:
    """Calls `module:factory`. Only the command line ever names one, and never a file."""
    factory = import_object(option, spec)
    try:
        return factory()
    except Exception as error:
        raise ValueError(
            f"{option} {spec} must return {product} when called without arguments, but raised "
            f"{type(error).__name__}: {error}"
        ) from error


def call_model_factory(spec: str) -> Any:
    """Calls the factory of `--model`, which must return a model."""
    model = call_factory("--model", spec, "a model")
    refuse_estimator(model)
    if not callable(model):
        raise ValueError(
            f"--model {spec} returned a {type(model).__name__}. It must build the network, load "
            "any weights into it, and return the network."
        )
    return model
