"""`smoothjax certify`."""

import re
from pathlib import Path
from typing import Any

import click
import jax

import smoothjax as sj
from smoothjax._cli import options
from smoothjax._cli.channels import arrange_for, is_channels_first, note_channels_first
from smoothjax._cli.options import COUNT, FILE
from smoothjax._evaluation.data import check_shard
from smoothjax._evaluation.labels import Classes
from smoothjax._sampling.foreign import is_torch_module
from smoothjax.datasets._folder import classes_with_litter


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
@click.option("--share-noise", is_flag=True, help="Give all inputs the same noise. It is faster.")
@click.option("--all-devices", is_flag=True, help="Split the samples between all devices.")
def certify(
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
    stop: Any = None if stop_within is None else sj.StopWithin(stop_within)
    if passed_on["reuse"] and Path(passed_on["reuse"]).resolve() == out.resolve():
        raise click.UsageError("--out must differ from --reuse: the earlier log is left as it is.")
    if ":" not in model and not Path(model).exists():
        raise ValueError(
            f"There is no file {model}. --model takes a checkpoint, or module:factory for a "
            "function of yours that returns the model."
        )
    reading = options.take_folder_options(passed_on)
    asked = options.take_noise_options(passed_on)
    network, noise, classes, bundled = _open_model(model, checkpoint, asked)
    if options.names_factory(data):
        inputs, labels = options.call_factory("--data", data, "a data set"), None
    else:
        if bundled and classes is None and Path(data).is_dir():
            classes = classes_with_litter(Path(data), dict(network.settings)["num_classes"])
        inputs, labels = options.load_data(data, data_dir, reading, "test", noise, classes)
        if bundled:
            inputs = arrange_for(network, data, inputs)
        else:
            note_channels_first(data, inputs)
    if is_torch_module(network):
        last = labels is not None and len(inputs.shape) == 4 and not is_channels_first(inputs)
        network = sj.from_torch(network, channels_last=last)
    run = sj.certify_dataset(
        jax.random.key(seed),
        network,
        inputs,
        labels,
        noise,
        path=out,
        stop=sj.StopAtRadii(stop_at) if stop_at else stop,
        mesh=jax.sharding.Mesh(jax.devices(), "devices") if all_devices else None,
        progress=not quiet,
        **passed_on,
    )
    if "shard" in run.settings:
        click.echo(f"This shard has {len(run):,} rows. `smoothjax merge` joins it to the others.")
    else:
        click.echo(sj.report(run), nl=False)


def _open_model(
    model: str, checkpoint: Path | None, asked: dict[str, Any]
) -> tuple[Any, sj.Noise, Classes | None, bool]:
    """The model, its noise, its classes if they are stored, and whether it is a bundled network."""
    bundled = Path(model).exists()
    if bundled and checkpoint is not None:
        raise click.UsageError("--checkpoint needs --model module:factory.")
    if not bundled and checkpoint is None:
        noise = options.make_noise(asked)
        return options.call_factory("--model", model, "a model"), noise, None, False
    blank = None if bundled else options.call_factory("--model", model, "a model")
    path = checkpoint or model
    noise = options.make_noise(asked, sj.models.load(path, model=blank).noise)
    saved = sj.models.load(path, noise=noise, model=blank)
    return saved.model, noise, saved.classes, bundled
