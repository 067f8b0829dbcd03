"""What `smoothjax certify` and `smoothjax estimate` share: their options, model, noise and data.

`prepare` opens the model and its noise, and reads the data in the form that the model takes. An
option that has the name of the function's argument is passed on as it is.
"""

import dataclasses
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click
import jax
import numpy as np

from smoothjax import models
from smoothjax._cascades.cascade import Cascade
from smoothjax._cli import naming, noises, options, sources
from smoothjax._cli.channels import arrange_for, note_channels_first
from smoothjax._cli.options import COUNT, FILE
from smoothjax._cli.quantizing import quantized_for
from smoothjax._cli.sources import Source
from smoothjax._cli.telling import note
from smoothjax._data.classes import SORTED
from smoothjax._data.intake import Intake, intake_of, measured
from smoothjax._data.matching import in_model_order
from smoothjax._files.formats import read_tensors
from smoothjax._functions.wrapping import from_function
from smoothjax._hub.classifier import from_transformers
from smoothjax._networks.prepared import Classifier
from smoothjax._noise.base import Noise
from smoothjax._program.foreign import is_torch_module
from smoothjax._quantization.quantize import DTYPES
from smoothjax._quantization.quantized_model import Quantized
from smoothjax._runs.inputs import check_shard
from smoothjax._runs.settings import settings_path
from smoothjax._torch.model import from_torch
from smoothjax._validation import is_channels_first
from smoothjax._voters.composite import parts_of
from smoothjax.datasets._folder import classes_with_litter
from smoothjax.models._shipped import SHIPPED

_WHAT_MODEL_TAKES = (
    f"--model takes {', '.join(SHIPPED)}, a checkpoint of `smoothjax train`, an image classifier "
    "of Transformers by its name or folder, an .onnx file, or module:factory. For any other model, "
    "write a function `make` in net.py that builds it and loads its weights, and pass "
    "--model net:make."
)


class _Opened(NamedTuple):
    """A model and its noise, and whether the model already multiplies in the type of --dtype."""

    model: Any
    noise: Noise
    has_dtype: bool = False


def _shard(text: str) -> tuple[int, int]:
    parts = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if parts is None:
        raise ValueError(f"{text!r} is not K/COUNT, such as 0/8 for the first of eight shards.")
    return check_shard((int(parts[1]), int(parts[2])))


_MODEL_OPTIONS: list[Callable] = [
    click.option(
        "--model",
        required=True,
        help=f"{', '.join(SHIPPED)}, a checkpoint, an image classifier of Transformers such as "
        "microsoft/resnet-50 or its folder, an .onnx file, or module:factory for a function that "
        "returns a model.",
    ),
    click.option(
        "--then",
        multiple=True,
        metavar="MODEL",
        help="The next stage of a cascade, for the rows still in doubt. It may be repeated.",
    ),
    click.option(
        "--margins",
        type=options.numbers,
        metavar="LEADS",
        help="For each stage but the last, the lead of its top logit at which it answers.",
    ),
    click.option(
        "--average", is_flag=True, help="Each stage averages its logits with the earlier."
    ),
    click.option(
        "--dtype",
        type=click.Choice(["float32", *DTYPES]),
        help="The type to multiply in: int8 suits a CPU, and bfloat16 a GPU. That makes another "
        "model, and the certificates are for it.",
    ),
    options.revision_option,
    click.option("--checkpoint", type=FILE, help="Weights from `smoothjax train --model`."),
]
_SAMPLING_OPTIONS: list[Callable] = [
    click.option("--out", type=FILE, required=True, help="The log. The same command resumes it."),
    click.option("--every", type=COUNT, default=1, help="Take every k-th input."),
    click.option("--shard", type=_shard, metavar="K/COUNT", help="Take one part, with K from 0."),
    click.option(
        "--num-samples",
        type=COUNT,
        default=100_000,
        help="Noisy copies of each input in a full run.",
    ),
    click.option(
        "--num-selection-samples", type=COUNT, default=100, help="Copies that choose its class."
    ),
    click.option("--alpha", default=0.001, help="The probability of a wrong certificate."),
    click.option("--batch-size", type=COUNT, help="The most rows in one model call."),
    click.option("--share-noise", is_flag=True, help="Faster, but failures become correlated."),
    click.option("--all-devices", is_flag=True, help="Split the samples between all devices."),
]
# The options that `prepare` takes.
sampling_options = options.stacked(*_MODEL_OPTIONS, options.shared_options, *_SAMPLING_OPTIONS)


def prepare(
    model: str,
    then: tuple[str, ...],
    margins: list[float] | None,
    average: bool,
    dtype: str | None,
    revision: str | None,
    checkpoint: Path | None,
    seed: int,
    quiet: bool,
    out: Path,
    all_devices: bool,
    **passed_on: Any,
) -> dict[str, Any]:
    """The arguments of `certify_dataset` or `estimate`, from a command's options."""
    if len(then) != len(margins or ()) or (average and not then):
        raise click.UsageError("A cascade needs --then, and as many --margins as later stages.")
    source = options.take_source(passed_on)
    noise_options = noises.take_noise_options(passed_on)

    opened = [
        _open_model(model, noise_options, dtype=dtype, revision=revision, checkpoint=checkpoint)
    ]
    first = opened[0].model
    noise = opened[0].noise
    opened += [_open_model(name, noise_options, dtype=dtype, noise=noise) for name in then]
    is_users_own = naming.is_factory(model) or _is_onnx(model)
    knows_layout = not is_users_own or isinstance(first, Classifier)
    inputs, labels = _read_data(source, first, noise, knows_layout=knows_layout, out=out)
    table = _table_of(first, source, inputs, for_share="sigma_share" in noise_options)
    noise = noises.for_table(noise, noise_options, table)
    noises.explain_sigmas(noise, table)
    if source.as_is:
        _accept_any_inputs(first)
    stages = _as_jax_models([each.model for each in opened], inputs, labels)
    whole = Cascade(stages, margins, average=average) if margins else stages[0]
    if dtype in DTYPES and not all(each.has_dtype for each in opened):
        whole = quantized_for(out, whole, inputs, labels, noise, str(dtype))
    return passed_on | {
        "key": jax.random.key(seed),
        "model": whole,
        "inputs": inputs,
        "labels": labels,
        "noise": noise,
        "path": out,
        "mesh": jax.sharding.Mesh(jax.devices(), "devices") if all_devices else None,
        "progress": not quiet,
    }


def open_for_reading(name: str, noise: Noise) -> Any:
    """The model that --model names, for what it knows of its inputs."""
    return _open_model(name, {}, dtype=None, noise=noise).model


def _table_of(network: Any, source: Source, inputs: Any, *, for_share: bool) -> Intake:
    """The columns that the noise is for, with the spread that they had in training."""
    known = intake_of(network)
    given = intake_of(inputs)
    if known.spread or not given.columns:
        return known
    if given.spread:  # It is that of --like.
        return given
    if given.categories and not known.columns and not source.as_is:
        raise ValueError(
            f"{source} has categorical columns, but the model does not say which code it has for "
            "each category. Name the table that it was trained on with --like. If its codes follow "
            "the sorted categories of this very table, pass --as-is."
        )
    if for_share:
        note(source, "the spreads are its own, since the model knows none from training")
    return measured(in_model_order(network, inputs))


def _open_model(
    name: str,
    noise_options: dict[str, Any],
    *,
    dtype: str | None,
    revision: str | None = None,
    checkpoint: Path | None = None,
    noise: Noise | None = None,
) -> _Opened:
    """The model that --model or --then names. A later stage is given the first one's `noise`."""
    name = os.path.expanduser(name)
    path = naming.checkpoint_path(name)
    is_factory = naming.is_factory(name)
    is_transformers = naming.is_on_hub(name) or path.is_dir()
    if checkpoint is not None and not is_factory:
        raise click.UsageError("--checkpoint needs --model module:factory.")
    naming.check_revision(revision, name)

    if is_transformers:
        noise = noise or noises.make_noise(noise_options)  # A mistake shows before the download.
        return _Opened(from_transformers(name, revision=revision), noise)
    if _is_onnx(name):
        noise = noise or noises.make_noise(noise_options)
        return _Opened(from_function(path), noise)
    if is_factory and checkpoint is None:
        noise = noise or noises.make_noise(noise_options)
        return _Opened(naming.call_model_factory(name), noise)

    if checkpoint is None:
        blank = None
        stored = _whole_checkpoint(name, path)
    else:
        path = checkpoint
        blank = _blank_network(name)
        stored = models.load(path, model=blank)
    if noise is None:
        noise = noises.make_noise(noise_options, stored.noise)
        if stored.intake.spread:
            noise = noises.for_table(noise, noise_options, stored.intake)
    # A bundled network has a setting for two of the types. A quantised model has one type for good.
    is_quantized = all(isinstance(part, Quantized) for part in parts_of(stored.model))
    has_dtype = is_quantized or (blank is None and dtype in ("float32", "bfloat16"))
    # The options build on the stored noise. Loading again with the result warns if the two differ.
    loaded = models.load(path, noise=noise, model=blank, dtype=dtype if has_dtype else None)
    return _Opened(loaded.model, noise, has_dtype)


def _is_onnx(name: str) -> bool:
    return name.lower().endswith(".onnx") and not naming.is_factory(name)


def _whole_checkpoint(name: str, path: Path) -> models.Checkpoint:
    """One that opens without the user's code. Any other file gets advice."""
    if not path.exists():
        raise ValueError(f"There is no file {name}. {_WHAT_MODEL_TAKES}")
    try:
        return models.load(path)
    except ValueError:
        _check_is_checkpoint(path)
        raise


def _check_is_checkpoint(path: Path) -> None:
    """Says what to do with a script, or with weights that another library wrote."""
    try:
        _, our_header = read_tensors(path)
    except ValueError as error:
        raise ValueError(
            f"{path} is damaged, or is no smoothjax checkpoint. {_WHAT_MODEL_TAKES}"
        ) from error
    if not our_header:
        raise ValueError(f"{path} is not a smoothjax checkpoint. {_WHAT_MODEL_TAKES}")


def _blank_network(factory: str) -> Any:
    """The user's network, into which --checkpoint is loaded."""
    network = naming.call_model_factory(factory)
    if is_torch_module(network):
        raise ValueError(
            "--checkpoint is for Flax weights from `smoothjax train`. Load PyTorch weights inside "
            f"{factory}, and leave out --checkpoint."
        )
    return network


def _read_data(
    source: Source, network: Any, noise: Noise, *, knows_layout: bool, out: Path
) -> tuple[Any, np.ndarray | None]:
    """The inputs and labels. A user's data set has None for the labels, which its items hold.

    Args:
        knows_layout: Whether we know where the network wants its channels. A user's own network
            gets the inputs as they are.
    """
    if naming.is_factory(source.name):
        return sources.data_from_factory(source, noise, network), None

    if source.has_subfolders and intake_of(network).classes is None:
        source = _with_earlier_classes(source, network if knows_layout else None, out)
    inputs, labels = sources.load_data(source, "test", noise, network)
    if knows_layout:
        return arrange_for(network, source, inputs), labels
    note_channels_first(source, inputs)
    return inputs, labels


def _with_earlier_classes(source: Source, network: object, out: Path) -> Source:
    """Labels subfolders for a model that does not know its classes, such as one of release 0.1.0.

    That release sorted the names of subfolders as text, and took a stray one for a class. A log
    that was begun with those labels must go on with them.
    """
    if "classes" in source.options:
        return source
    with_strays = None
    settings = getattr(network, "settings", None)
    if settings:
        with_strays = classes_with_litter(Path(source.name), dict(settings)["num_classes"])

    if settings_path(out).exists():
        note(out, "it is resumed with the subfolders labelled in their order as text")
        return source.with_classes(with_strays or SORTED)
    if with_strays:
        raise ValueError(
            f"The labels of {source} are in doubt: the model may have a logit for a stray folder, "
            f"as release 0.1.0 gave it. If so, pass --classes '{','.join(with_strays)}'. If the "
            "folder lacks a class instead, list the model's classes there."
        )
    return source


def _accept_any_inputs(network: Any) -> None:
    """For --as-is: the network forgets the scale and size of the inputs that it was trained on."""
    intake = intake_of(network)
    if intake.categories:  # Its codes mean nothing in other columns, so it keeps their titles.
        network.intake = dataclasses.replace(intake, shape=(), low=(), high=())
    elif intake.low or intake.shape or intake.columns:
        network.intake = dataclasses.replace(intake.without_columns(), shape=())


def _as_jax_models(stages: list[Any], inputs: Any, labels: np.ndarray | None) -> list[Any]:
    """Wraps PyTorch's modules. A user's data set is taken to suit them as it is."""
    are_our_images = labels is not None and len(inputs.shape) == 4
    channels_last = are_our_images and not is_channels_first(inputs.shape)
    return [
        from_torch(stage, channels_last=channels_last) if is_torch_module(stage) else stage
        for stage in stages
    ]
