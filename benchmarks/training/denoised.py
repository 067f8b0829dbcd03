"""Denoised smoothing on CIFAR-10: fine-tunes DINOv2 behind a diffusion denoiser, and certifies."""

import argparse
import functools
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from flax import nnx

import smoothjax as sj
from benchmarks import fashion, timing
from smoothjax._backend.tuning import tuning_for
from smoothjax._files.atomic import write_atomically
from smoothjax._program.interpreter import Interpreter
from smoothjax._program.tracing import trace_model

DENOISER, CLASSIFIER, IMAGE_SIZE = "google/ddpm-cifar10-32", "facebook/dinov2-small", 112
SIGMA, RADII, DTYPE = 0.25, (0, 0.25), jnp.bfloat16
KEY, NOISE = jax.random.key(0), sj.Gaussian(SIGMA)
PART, BATCH, SELECTION = 400, 16, 8  # Images in a cached file, rows in a call, selection samples.
RATE, HEAD_RATE, FROZEN = 5e-5, 3e-4, 6  # Of the twelve blocks, the first FROZEN are not trained.

TUNING = tuning_for()
jit = functools.partial(jax.jit, compiler_options=dict(TUNING.options + TUNING.matrix_options))


def call(model: nnx.Module, x: jax.Array) -> jax.Array:
    """`model(x)` as `certify` runs it, so that a CPU's matrix units may take its products."""
    return Interpreter(isolates=True)(trace_model(model, x, len(x)), x)


forward = jit(call)


def in_batches(model: nnx.Module, inputs: np.ndarray) -> np.ndarray:
    return np.concatenate([forward(model, x) for x in np.split(inputs, len(inputs) // BATCH)])


@functools.cache
def denoiser() -> nnx.Module:
    return sj.models.pretrained_denoiser(DENOISER, SIGMA, dtype=DTYPE)


def denoised(train: sj.datasets.Split, parts: range, results: Path) -> sj.datasets.Split:
    """One noisy copy of each training image in these parts, denoised. Each part is kept."""
    images, labels = [], []
    for part in parts:
        rows, path = slice(part * PART, (part + 1) * PART), results / f"denoised-{part}.safetensors"
        if not path.exists():
            clean, start = train.inputs[rows], time.perf_counter()
            noisy = clean + SIGMA * np.random.default_rng(part).standard_normal(clean.shape, "f")
            output = in_batches(denoiser(), noisy)
            write_atomically(path, safetensors.numpy.save({"images": output.astype(np.float16)}))
            error, seconds = np.sqrt(np.mean((output - clean) ** 2)), time.perf_counter() - start
            print(f"Part {part}: a pixel is off by {error:.4f}, {seconds:.0f} s", flush=True)
        images.append(safetensors.numpy.load_file(path)["images"].astype(np.float32))
        labels.append(train.labels[rows])
    return sj.datasets.Split(np.concatenate(images), np.concatenate(labels))


def augment(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Mirrors half of the images, and shifts each by up to two pixels."""
    padded = np.pad(images, ((0, 0), (2, 2), (2, 2), (0, 0)), "reflect")
    moves = zip(padded, *rng.integers(5, size=(2, len(images))), strict=True)
    return np.stack([x[i : i + 32, j : j + 32][:, :: rng.choice([1, -1])] for x, i, j in moves])


def is_trained(path: tuple, _: nnx.Variable) -> bool:
    return path[0] in ("norm", "head") or (path[0] == "blocks" and int(path[1]) >= FROZEN)


def rate_of(path: tuple) -> float:
    return HEAD_RATE if path[0].key == "head" else RATE


def train_epoch(model: sj.models.ViT, data: sj.datasets.Split, epoch: int, epochs: int) -> None:
    """Adam starts afresh and warms up in each epoch, so the weights are all that a resume needs."""
    steps, rng = len(data.labels) // BATCH, np.random.default_rng(epoch)
    cosine = optax.cosine_decay_schedule(1, steps * epochs)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1),
        optax.adam(lambda step: cosine(epoch * steps + step) * jnp.minimum((step + 1) / 40, 1)),
    )
    graph, weights, fixed = nnx.split(nnx.clone(model), is_trained, ...)

    def loss(weights: nnx.State, fixed: nnx.State, x: jax.Array, y: jax.Array) -> jax.Array:
        logits = call(nnx.merge(graph, weights, fixed, copy=True), x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    @functools.partial(jit, donate_argnums=1)
    def step(weights: nnx.State, state: optax.OptState, fixed: nnx.State, batch: tuple) -> tuple:
        value, gradient = jax.value_and_grad(loss)(weights, fixed, *batch)
        updates, state = optimizer.update(gradient, state)
        updates = jax.tree.map_with_path(lambda path, u: rate_of(path) * u, updates)
        return optax.apply_updates(weights, updates), state, value

    state, losses, start = optimizer.init(weights), [], time.perf_counter()
    for rows in rng.permutation(len(data.labels)).reshape(steps, BATCH):
        batch = augment(data.inputs[rows], rng), data.labels[rows]
        weights, state, value = step(weights, state, fixed, batch)
        losses.append(float(value))
        if len(losses) % 25 == 0:
            mean, seconds = np.mean(losses[-25:]), time.perf_counter() - start
            print(f"Step {len(losses)} of {steps}: loss {mean:.3f}, {seconds:.0f} s", flush=True)
    nnx.update(model, weights)


def classifier(options: argparse.Namespace) -> sj.models.ViT:
    """Fine-tunes on the first training images, and validates on the last. Each epoch is kept."""
    train = sj.datasets.cifar10(folder=options.data_dir).train
    model = sj.models.pretrained_vit(CLASSIFIER, num_classes=10, image_size=IMAGE_SIZE, dtype=DTYPE)
    last = len(train.labels) // PART - 1
    data = denoised(train, range(min(options.parts, last)), options.results)
    held_out = denoised(train, range(last, last + 1), options.results)
    for epoch in range(options.epochs):
        path = options.results / f"{recipe(options)}-epoch-{epoch + 1}.safetensors"
        if path.exists():
            model = sj.models.load(path).model
            continue
        train_epoch(model, data, epoch, options.epochs)
        sj.models.save(path, model, NOISE)
        accuracy = np.mean(in_batches(model, held_out.inputs).argmax(-1) == held_out.labels)
        print(f"Epoch {epoch + 1}: {accuracy:.1%} right on denoised validation images", flush=True)
    return model


def recipe(options: argparse.Namespace) -> str:
    return f"dinov2-{options.parts * PART}x{options.epochs}"


def certify(options: argparse.Namespace) -> None:
    """Prints certified accuracy beside that of the published logs, on the same images."""
    logs = sorted((options.published / "cifar10").glob(f"*-{SIGMA}.tsv"))
    if not logs:
        raise SystemExit(f"{options.published} has no logs named cifar10/*-{SIGMA}.tsv.")
    test = sj.datasets.cifar10(folder=options.data_dir).test
    run = sj.certify_dataset(
        KEY, nnx.Sequential(denoiser(), classifier(options)), *test, NOISE,
        path=options.results / f"{recipe(options)}.tsv", every=options.every,
        num_samples=options.samples, num_selection_samples=SELECTION, stop=sj.StopAtRadii(RADII),
        batch_size=BATCH, chunk_size=10,
    )  # fmt: skip
    ours = certified(run, run.index)
    rows = [["Denoised DINOv2", *(f"{hits.mean():.1f}" for hits in ours), "", ""]]
    for theirs in map(sj.read_run, logs):
        hits = certified(theirs, run.index)
        leads = (fashion.paired(lead, digits=1) for lead in ours - hits)
        rows.append([theirs.name, *(f"{value:.1f}" for value in hits.mean(1)), *leads])
    columns = [f"{title} at {r}" for title in ("Accuracy", "Our lead") for r in RADII]
    timing.print_table(["Model", *columns], rows)
    print(f"{len(run)} images, {np.sum(run.num_samples + SELECTION)} samples\n")


def certified(run: sj.Run, indices: np.ndarray) -> np.ndarray:
    """100 where an image is correct and certified, and otherwise 0, with a row for each radius."""
    hits = run.correct & (run.radius >= np.array(RADII)[:, None])
    return 100.0 * hits[:, np.isin(run.index, indices)]


def speed(options: argparse.Namespace) -> None:
    """The same pipeline in a plain PyTorch loop. The weights' values do not affect the time."""
    from benchmarks.training import torch_denoised

    image, rows = np.full((1, 32, 32, 3), 0.5, np.float32), []
    for name in options.dtypes:
        front = sj.models.pretrained_denoiser(DENOISER, SIGMA, dtype=name)
        vit = sj.models.pretrained_vit(
            CLASSIFIER, num_classes=10, image_size=IMAGE_SIZE, dtype=name
        )
        vit.head.bias[...] += np.arange(10, dtype=np.float32)  # A head of zeros is refused.
        model = nnx.Sequential(front, vit)

        def ours(n: int, model: nnx.Module = model) -> int:
            sizes = {"num_samples": n - BATCH, "num_selection_samples": BATCH, "batch_size": BATCH}
            jax.block_until_ready(sj.certify(KEY, model, image, NOISE, **sizes))
            return n

        module = torch_denoised.Pipeline(DENOISER, CLASSIFIER, front.timestep, IMAGE_SIZE)
        contenders = {"ours": ours, "torch": torch_denoised.plain_loop(module, SIGMA, name, BATCH)}
        for contender in contenders.values():
            contender(options.timed)
        rates = timing.interleave(contenders, options.timed, options.rounds)
        ratio = timing.spread(rates["ours"] / rates["torch"])
        rows.append([name, *(timing.spread(rate, ".1f") for rate in rates.values()), ratio])
    timing.print_table(["Type", "Samples a second", "In PyTorch", "Ratio"], rows)


def main() -> None:
    stages = {"train": classifier, "certify": certify, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("published", type=Path, help="the folder of published logs")
    add("--data-dir", help="a folder with CIFAR-10; by default it is fetched")
    add("--results", type=Path, default=Path("results"), help="finished work is kept here")
    add("--stages", nargs="+", choices=stages, default=["certify", "speed"])
    add("--parts", type=int, default=15, help=f"training images, in parts of {PART}")
    add("--epochs", type=int, default=2)
    add("--every", type=int, default=50, help="the step between test images")
    add("--samples", type=int, default=1000, help="the most estimation samples for an image")
    add("--dtypes", nargs="+", default=["float32", "bfloat16"], help="the types to time")
    add("--timed", type=int, default=8 * BATCH, help="samples in a round of timing")
    add("--rounds", type=int, default=3)
    options = parser.parse_args()
    timing.print_hardware()
    for stage in options.stages:
        stages[stage](options)


if __name__ == "__main__":
    main()
