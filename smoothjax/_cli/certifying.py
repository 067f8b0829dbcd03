"""`smoothjax certify`."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

import click
import jax
import numpy as np

from smoothjax import models
from smoothjax._cascades.cascade import Cascade
from smoothjax._certification.stopping import StopAtRadii, StopWithin
from smoothjax._cli import options, sources
from smoothjax._cli.options import COUNT, FILE
from smoothjax._cli.sources import Source, arrange_for, is_channels_first, note_channels_first
from smoothjax._data.classes import SORTED
from smoothjax._data.intake import intake_of
from smoothjax._files.formats import read_tensors
from smoothjax._hub.classifier import Classifier, from_transformers
from smoothjax._hub.porting import is_hub_name
from smoothjax._noise.base import Noise
from smoothjax._program.foreign import is_torch_module
from smoothjax._reports.report import report
from smoothjax._runs.dataset import certify_dataset
from smoothjax._runs.inputs import check_shard
from smoothjax._torch.model import from_torch
from smoothjax.datasets._folder import classes_with_litter
from smoothjax.models._shipped import SHIPPED

_MODELS = (
    f"--model takes {', '.join(SHIPPED)}, a checkpoint of `smoothjax train`, an image classifier "
    "of Transformers by its name or folder, or module:factory. For any other model, write a "
    "function `make` in net.py that builds it and loads its weights, and pass --model net:make."
)
_FILES = (".bin", ".ckpt", ".onnx", ".pt", ".pth", ".py", ".safetensors")


def _shard(text: str) -> tuple[int, int]:
    if not (parts := re.fullmatch(r"(\d+)/(\d+)", text.strip())):
        raise ValueError(f"{text!r} is not K/COUNT, such as 0/8 for the first of eight shards.")
    return check_shard((int(parts[1]), int(parts[2])))


@click.command()
@click.option(
    "--model", required=True,
    help=f"{', '.join(SHIPPED)}, a checkpoint, an image classifier of Transformers such as "
    "microsoft/resnet-50 or its folder, or module:factory for a function that returns a model.",
)  # fmt: skip
@click.option(
    "--then", multiple=True, metavar="MODEL",
    help="The next stage of a cascade, for the rows that are still in doubt. It may be repeated.",
)  # fmt: skip
@click.option(
    "--margins", type=options.numbers, metavar="LEADS",
    help="For each stage but the last, the lead of its top logit at which it answers.",
)  # fmt: skip
@click.option("--average", is_flag=True, help="Each stage averages its logits with the earlier.")
@click.option("--revision", help="The branch, tag or commit of a model on Hugging Face.")
@click.option("--checkpoint", type=FILE, help="Weights from `smoothjax train --model`.")
@options.shared_options
@click.option("--out", type=FILE, required=True, help="The log. The same command resumes it.")
@click.option("--every", type=COUNT, default=1, help="Certify every k-th input.")
@click.option("--shard", type=_shard, metavar="K/COUNT", help="Certify one part, with K from 0.")
@click.option(
    "--reuse", type=options.LOG,
    help="An earlier log. Only new inputs and new samples are run.",
)  # fmt: skip
@click.option("--num-samples", type=COUNT, default=100_000, help="Noisy copies of each input.")
@click.option(
    "--num-selection-samples", type=COUNT, default=100, help="Copies that choose its class."
)
@click.option("--alpha", default=0.001, help="The probability of a wrong certificate.")
@click.option(
    "--bound",
    type=options.BOUND,
    default="one_vs_rest",
    help="runner_up also bounds the second class.",
)
@click.option(
    "--stop-at", type=options.numbers, metavar="RADII", help="Stop once these radii are decided."
)
@click.option("--stop-within", type=float, help="Stop once the radius is about this close.")
@click.option("--top-k", type=COUNT, help="Certify that the label stays among so many classes.")
@click.option("--batch-size", type=COUNT, help="The most rows in one model call.")
@click.option("--share-noise", is_flag=True, help="Faster, but failures become correlated.")
@click.option("--all-devices", is_flag=True, help="Split the samples between all devices.")
def certify_command(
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
    stop_at: list[float] | None,
    stop_within: float | None,
    all_devices: bool,
    **passed_on: Any,
) -> None:
    """Certify a test set, and write a log. After an interruption, the same command resumes."""
    if stop_at is not None and stop_within is not None:
        raise click.UsageError("Pass --stop-at or --stop-within, not both.")
    stop: Any = None if stop_within is None else StopWithin(stop_within)
    if passed_on["reuse"] and Path(passed_on["reuse"]).resolve() == out.resolve():
        raise click.UsageError("--out must differ from --reuse: the earlier log is left as it is.")
    if len(then) != len(margins or ()) or (average and not then):
        raise click.UsageError("A cascade needs --then, and as many --margins as later stages.")
    source = options.take_source(passed_on)
    asked = options.take_noise_options(passed_on)
    network, noise = _open_model(os.path.expanduser(model), revision, checkpoint, asked, dtype)
    later = [_open_model(os.path.expanduser(x), None, None, asked, dtype, noise)[0] for x in then]
    ours = not sources.is_factory(model) or isinstance(network, Classifier)
    if sources.is_factory(source.name):
        source.taking("a function of yours")
        inputs, labels = options.call_factory("--data", source.name, "a data set"), None
        sources.check_units(source, inputs, noise, network)
    else:
        if source.has_subfolders and intake_of(network).classes is None:
            source = _with_earlier_classes(source, network if ours else None, out)
        inputs, labels = sources.load_data(source, "test", noise, network)
        if ours:
            inputs = arrange_for(network, source, inputs)
        else:
            note_channels_first(source, inputs)
    if source.as_is and (intake := intake_of(network)).low + intake.shape:
        network.intake = dataclasses.replace(intake, columns=(), shape=(), low=(), high=())
    last = labels is not None and len(inputs.shape) == 4 and not is_channels_first(inputs)
    stages = [
        from_torch(x, channels_last=last) if is_torch_module(x) else x for x in (network, *later)
    ]
    network = Cascade(stages, margins, average=average) if margins else stages[0]
    run = certify_dataset(
        jax.random.key(seed),
        network,
        inputs,
        labels,
        noise,
        path=out,
        stop=StopAtRadii(stop_at) if stop_at else stop,
        mesh=jax.sharding.Mesh(jax.devices(), "devices") if all_devices else None,
        progress=not quiet,
        **passed_on,
    )
    if "shard" in run.settings:
        click.echo(f"This shard has {len(run):,} rows. `smoothjax merge` joins it to the others.")
    else:
        click.echo(report(run), nl=False)
        options.explain_table()
    sources.note(str(out), f"it is certified under {noise}")
    if run.stage_shares:
        shares = ", ".join(f"{share:.1%}" for share in run.stage_shares)
        sources.note(str(out), f"the stages ran on {shares} of the samples")
    unanimous = run.correct & (run.count == run.settings["num_samples"])
    if not (run.task or stop_at) and np.mean(unanimous) > 0.5:
        sources.note(str(out), "most votes are unanimous, so more samples would give larger radii")


def _with_earlier_classes(source: Source, network: object, out: Path) -> Source:
    """For a model that has no classes. A log that was begun in sorted order goes on in it."""
    resumes, litter = out.with_name(out.name + ".json").exists(), None
    if (settings := getattr(network, "settings", None)) and "classes" not in source.options:
        litter = classes_with_litter(Path(source.name), dict(settings)["num_classes"])
    if litter and not resumes:
        raise ValueError(
            f"The labels of {source} are in doubt: the model may have a logit for a stray folder, "
            f"as release 0.1.0 gave it. If so, pass --classes '{','.join(litter)}'. If the folder "
            "lacks a class instead, list the model's classes there."
        )
    if not resumes or "classes" in source.options:
        return source
    sources.note(out, "it is resumed with the subfolders labelled in their order as text")
    return source.with_classes(litter or SORTED)


def _open_model(
    model: str,
    revision: str | None,
    checkpoint: Path | None,
    asked: dict[str, Any],
    dtype: str | None,
    known: Noise | None = None,
) -> tuple[Any, Noise]:
    """The model and its noise, which for a later stage is `known`."""
    path, bundled = options.checkpoint_path(model), not sources.is_factory(model)
    on_hub = "/" in model and is_hub_name(model) and path.suffix not in _FILES
    if bundled and checkpoint is not None:
        raise click.UsageError("--checkpoint needs --model module:factory.")
    if revision is not None and not on_hub:
        raise click.UsageError("--revision needs the name of a model on Hugging Face as --model.")
    if dtype is not None and (on_hub or path.is_dir() or not bundled):
        raise click.UsageError(f"--dtype is for checkpoints of the bundled networks, not {model}.")
    if on_hub or path.is_dir():
        noise = known or options.make_noise(asked)
        return from_transformers(model, revision=revision), noise
    if bundled and not path.exists():
        raise ValueError(f"There is no file {model}. {_MODELS}")
    if not bundled and checkpoint is None:
        noise = known or options.make_noise(asked)
        return options.call_model_factory(model), noise
    blank, path = None if bundled else options.call_model_factory(model), checkpoint or path
    if is_torch_module(blank):
        raise ValueError(
            f"--checkpoint is for Flax weights from `smoothjax train`. Load PyTorch weights inside "
            f"{model}, and leave out --checkpoint."
        )
    try:
        stored = models.load(path, model=blank).noise
    except ValueError:
        if bundled:
            _check_ours(str(path))
        raise
    noise = known or options.make_noise(asked, stored)
    return models.load(path, noise=noise, model=blank, dtype=dtype).model, noise


def _check_ours(path: str) -> None:
    """Says what to do with a script, or with weights that another library wrote."""
    try:
        ours = bool(read_tensors(path)[1])
    except ValueError as error:
        raise ValueError(f"{path} is damaged, or is no smoothjax checkpoint. {_MODELS}") from error
    if not ours:
        raise ValueError(f"{path} is not a smoothjax checkpoint. {_MODELS}")
