"""`smoothjax certify`."""

import re
from pathlib import Path
from typing import Any

import click
import jax
import numpy as np

from smoothjax import models
from smoothjax._certification.stopping import StopAtRadii, StopWithin
from smoothjax._cli import options, sources
from smoothjax._cli.options import COUNT, FILE
from smoothjax._cli.sources import arrange_for, is_channels_first, note_channels_first
from smoothjax._data.classes import Classes
from smoothjax._files.formats import read_tensors
from smoothjax._noise.base import Noise
from smoothjax._program.foreign import is_torch_module
from smoothjax._reports.report import report
from smoothjax._runs.dataset import certify_dataset
from smoothjax._runs.inputs import check_shard
from smoothjax._torch.model import from_torch
from smoothjax.datasets._folder import classes_with_litter

_MODELS = (
    "--model takes a checkpoint of `smoothjax train`, or module:factory. For any other model, "
    "write a function `make` in net.py that builds it and loads its weights, and pass "
    "--model net:make."
)


def _shard(text: str) -> tuple[int, int]:
    if not (parts := re.fullmatch(r"(\d+)/(\d+)", text.strip())):
        raise ValueError(f"{text!r} is not K/COUNT, such as 0/8 for the first of eight shards.")
    return check_shard((int(parts[1]), int(parts[2])))


@click.command()
@click.option(
    "--model", required=True,
    help="A checkpoint, or module:factory for a function of yours that returns the model.",
)  # fmt: skip
@click.option("--checkpoint", type=FILE, help="Weights from `smoothjax train --model`.")
@options.shared_options
@click.option("--out", type=FILE, required=True, help="The log. The same command resumes it.")
@click.option("--every", type=COUNT, default=1, help="Certify every k-th input.")
@click.option("--shard", type=_shard, metavar="K/COUNT", help="Certify one part, with K from 0.")
@click.option(
    "--reuse", type=click.Path(exists=True, dir_okay=False),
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
    checkpoint: Path | None,
    data: str,
    data_dir: str | None,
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
    reading = options.take_folder_options(passed_on)
    asked = options.take_noise_options(passed_on)
    network, noise, classes, bundled = _open_model(model, checkpoint, asked)
    if sources.names_factory(data):
        inputs, labels = options.call_factory("--data", data, "a data set"), None
    else:
        if bundled and classes is None and Path(data).is_dir():
            classes = classes_with_litter(Path(data), dict(network.settings)["num_classes"])
        inputs, labels = sources.load_data(data, data_dir, reading, "test", noise, classes)
        if bundled:
            inputs = arrange_for(network, data, inputs, "channel_axis" in asked)
        else:
            note_channels_first(data, inputs)
    if is_torch_module(network):
        last = labels is not None and len(inputs.shape) == 4 and not is_channels_first(inputs)
        network = from_torch(network, channels_last=last)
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
    if not (run.task or stop_at) and np.mean(run.count == run.settings["num_samples"]) > 0.5:
        sources.note(str(out), "most votes are unanimous, so more samples would give larger radii")


def _open_model(
    model: str, checkpoint: Path | None, asked: dict[str, Any]
) -> tuple[Any, Noise, Classes | None, bool]:
    """The model, its noise, its classes if they are stored, and whether it is a bundled network."""
    bundled = Path(model).exists()
    if not bundled and ":" not in model:
        raise ValueError(f"There is no file {model}. {_MODELS}")
    if bundled and checkpoint is not None:
        raise click.UsageError("--checkpoint needs --model module:factory.")
    if not bundled and checkpoint is None:
        noise = options.make_noise(asked)
        return options.call_model_factory(model), noise, None, False
    blank, path = None if bundled else options.call_model_factory(model), checkpoint or model
    if is_torch_module(blank):
        raise ValueError(
            f"--checkpoint is for Flax weights from `smoothjax train`. Load PyTorch weights inside "
            f"{model}, and leave out --checkpoint."
        )
    try:
        stored = models.load(path, model=blank).noise
    except ValueError:
        if bundled:
            _check_ours(model)
        raise
    noise = options.make_noise(asked, stored)
    saved = models.load(path, noise=noise, model=blank)
    return saved.model, noise, saved.classes, bundled


def _check_ours(path: str) -> None:
    """Says what to do with a script, or with weights that another library wrote."""
    try:
        ours = bool(read_tensors(path)[1])
    except ValueError as error:
        raise ValueError(f"{path} is damaged, or is no smoothjax checkpoint. {_MODELS}") from error
    if not ours:
        raise ValueError(f"{path} is not a smoothjax checkpoint. {_MODELS}")
