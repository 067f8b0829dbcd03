"""`smoothjax train`: it finds its data and its network, chooses options of `fit`, and calls it.

Beside `--out` it keeps the state from which the same command resumes, and a checkpoint of the last
finished epoch. Both go once the training has ended.
"""

import functools
from pathlib import Path
from typing import Any

import click
import jax
from flax import nnx

from smoothjax._autotrain.architectures import ARCHITECTURES
from smoothjax._autotrain.picking import architecture_for
from smoothjax._autotrain.setting_up import options_for
from smoothjax._checkpoints.checkpoint import write_checkpoint
from smoothjax._cli import examples, naming, noises, options, starts, teaching
from smoothjax._cli.following import StepTable, show_validation
from smoothjax._cli.options import COUNT, FILE
from smoothjax._cli.telling import say
from smoothjax._files.locks import locked
from smoothjax._training.fit import fit
from smoothjax._training.state import stored_version


@click.command()
@options.shared_options
@click.option("--out", type=FILE, required=True, help="The checkpoint to write.")
@click.option(
    "--architecture",
    type=click.Choice(list(ARCHITECTURES)),
    help="By default, the network is chosen for the data, with a recipe that suits it.",
)
@click.option(
    "--model",
    help="Start from a checkpoint, a shipped model, or the NNX module that module:factory returns. "
    "A ResNet, ViT or DINOv2 of Hugging Face, such as timm/resnet18.a1_in1k or its folder, gets a "
    "new head for the data's classes, and runs at any --image-size.",
)
@options.revision_option
@click.option(
    "--wrt",
    multiple=True,
    metavar="PATH",
    help="Train only this part, such as head or layers.2, and freeze the rest. It may be repeated.",
)
@click.option(
    "--target-radius",
    type=options.numbers,
    metavar="RADIUS",
    help="Maximise certified accuracy at this radius, or between two with a comma.",
)
@click.option("--floor", type=float, help="The weight, up to 1, of inputs far from the target.")
@click.option(
    "--effort",
    type=click.FloatRange(0, 1000, min_open=True),
    default=1.0,
    help="Take about this many times as long, for a better model: more epochs, a larger network.",
)
@click.option("--epochs", type=COUNT, help="Passes over the data. By default 30, or what suits.")
@click.option(
    "--loss",
    type=click.Choice(list(teaching.LOSSES)),
    default="default",
    help="default also moves the inputs towards the decision boundary.",
)
@click.option("--attack-radius", type=float, help="Train on SmoothAdv's attack of this radius.")
@click.option("--num-samples", type=COUNT, help="Noisy copies of each input, if not what suits.")
@click.option("--batch-size", type=COUNT, help="Inputs in a step.")
@click.option("--learning-rate", type=float, help="The peak of the optimiser's schedule.")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16"]),
    help="The type that a bundled or pretrained network multiplies in.",
)
@click.option("--teacher", help="A checkpoint or a shipped model, whose answers are to be learned.")
@click.option("--random-crop", type=COUNT, metavar="PIXELS", help="Move images up to this far.")
@click.option("--flip", is_flag=True, help="Mirror half of the images.")
@click.option("--average", type=float, metavar="DECAY", help="Average the weights, as with 0.999.")
@click.option("--sample-weights", type=FILE, help="An .npy file with a weight for each input.")
@click.option("--hold-out", type=COUNT, help="Set this many inputs aside, to certify each epoch.")
@click.option(
    "--validation-samples", type=COUNT, default=2000, help="Copies of each held-out input."
)
@click.option(
    "--validation-budget", type=COUNT, help="Estimate their figures from about so many copies each."
)
@click.option("--keep-best", is_flag=True, help="Save the epoch that did best on --hold-out.")
@click.option(
    "--best-by",
    type=click.Choice(["accuracy", "radius", "target"]),
    help="Keep the best epoch by this figure. By default the target if there is one, else radius.",
)
@click.option(
    "--patience",
    type=COUNT,
    metavar="EPOCHS",
    help="Stop after so many epochs without a new best, and save the best.",
)
@click.option("--log-steps", is_flag=True, help="Write each step's loss to <out>.steps.tsv.")
@click.option("--steps-per-epoch", type=COUNT, help="For a data loader that has no length.")
@click.option("--num-inputs", type=COUNT, help="The size of a loader's data set, for a target.")
def train_command(
    seed: int,
    quiet: bool,
    out: Path,
    architecture: str | None,
    model: str | None,
    revision: str | None,
    dtype: str | None,
    wrt: tuple[str, ...],
    effort: float,
    floor: float | None,
    sample_weights: Path | None,
    hold_out: int | None,
    log_steps: bool,
    **passed_on: Any,
) -> None:
    """Train a network for a large certified radius. The same command resumes it."""
    if model is not None and architecture is not None:
        raise click.UsageError("Pass --model or --architecture, not both.")
    naming.check_revision(revision, model)
    _claim(out)
    state_path = out.with_name(out.name + ".state")
    unfinished = out.with_stem(out.stem + ".unfinished")
    if model is not None and Path(model).resolve() == unfinished.resolve():
        raise ValueError(
            f"This training would overwrite {model}, which it starts from. Choose another --out. "
            "To resume an interrupted training instead, repeat its own command."
        )

    # These two take their own options out of `passed_on`. The rest are for `fit`.
    source = options.take_source(passed_on)
    noise_options = noises.take_noise_options(passed_on)
    asked = teaching.asked_of_fit(**passed_on, state_path=state_path)
    if hold_out is None and asked.keys() & {"keep_best", "patience"}:
        raise click.UsageError("--keep-best, --best-by and --patience need a --hold-out.")

    if model is not None:
        start = starts.start_from(model, source, noise_options, dtype=dtype, revision=revision)
    else:
        if architecture is None and stored_version(state_path) in (1, 2):
            architecture = "mlp"  # It was the default when this training began.
        choose = functools.partial(architecture_for, effort=effort, state_path=state_path)
        start = starts.start_anew(
            architecture or choose, source, noise_options, dtype=dtype, seed=seed
        )
    data = start.data
    noise = noises.for_table(start.noise, noise_options, data.intake)
    noises.explain_sigmas(noise, data.intake)
    if sample_weights is not None:
        data = examples.with_weights(data, sample_weights)
    if hold_out is not None:
        data = examples.hold_out(data, hold_out)

    network = start.build(data, noise)
    trained_part = teaching.filter_for(wrt, network)
    name = data.architecture if start.has_recipe else None
    chosen = options_for(
        network,
        name,
        data.inputs,
        data.labels,
        data.intake,
        noise,
        asked,
        say,
        effort=effort,
        is_new=model is None,
    )
    if floor is not None:
        chosen["target_radius"] = teaching.with_floor(chosen.get("target_radius"), floor)

    def after_epoch(so_far: nnx.Module, metrics: dict[str, float]) -> None:
        write_checkpoint(unfinished, so_far, noise, data.intake, own=start.is_own)
        if hold_out:
            show_validation(
                metrics, noise, chosen["validation_samples"], chosen.get("target_radius")
            )

    try:
        trained = fit(
            jax.random.key(seed),
            network,
            data.inputs,
            data.labels,
            noise,
            wrt=trained_part,
            sample_weights=data.sample_weights,
            validation=data.validation,
            on_step=StepTable(out.with_name(out.name + ".steps.tsv")) if log_steps else None,
            on_epoch=after_epoch,
            progress=not quiet,
            **chosen,
        )
    except KeyboardInterrupt:
        if unfinished.exists():
            say(f"\n{unfinished} holds the last finished epoch, and can be certified.")
        raise
    _check_absent(out)  # Other programs take no lock. The state file keeps this model.
    write_checkpoint(out, trained, noise, data.intake, own=start.is_own)
    state_path.unlink(missing_ok=True)
    unfinished.unlink(missing_ok=True)
    click.echo(f"Saved {out}, trained for {noise}.")


def _claim(out: Path) -> None:
    """Keeps other commands from training into the same file until this one ends."""
    _check_absent(out)
    click.get_current_context().with_resource(locked(out))
    _check_absent(out)  # The last holder of the lock may have written it meanwhile.


def _check_absent(out: Path) -> None:
    if out.exists():
        raise ValueError(f"{out} exists already. Remove it, or choose another --out.")
