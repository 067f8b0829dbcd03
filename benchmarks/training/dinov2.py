"""Fine-tunes DINOv2 on CIFAR-10 images that a diffusion model has denoised.

It has a loop of its own, since `sj.train` would draw new noise in each epoch, and denoising costs
far more than a step. Here each image is denoised once, and kept on the disk.
"""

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
from smoothjax._backend.tuning import tuning_for
from smoothjax._files.atomic import write_atomically
from smoothjax._passes.cpu.matrix_units import isolate_products
from smoothjax._program.interpreter import run_program
from smoothjax._program.tracing import trace_model

DENOISER = "google/ddpm-cifar10-32"
CLASSIFIER = "facebook/dinov2-small"
IMAGE_SIZE = 112
SIGMA = 0.25
PART = 400  # Images in a cached file.
BATCH = 16  # Rows in a call.
RATE = 5e-5
HEAD_RATE = 3e-4
FROZEN = 6  # Of the twelve blocks, so many of the first are not trained.

TUNING = tuning_for()
# Matrix units, which accelerators and some CPUs have, multiply in bfloat16.
DTYPE = jnp.bfloat16 if TUNING.matrix_options or jax.default_backend() != "cpu" else jnp.float32
jit = functools.partial(jax.jit, compiler_options=dict(TUNING.options + TUNING.matrix_options))


def call(model: nnx.Module, x: jax.Array) -> jax.Array:
    """`model(x)` as `certify` runs it, so that a CPU's matrix units may take its products."""
    return run_program(isolate_products(trace_model(model, x, len(x))), x)


forward = jit(call)


def in_batches(model: nnx.Module, inputs: np.ndarray) -> np.ndarray:
    return np.concatenate([forward(model, x) for x in np.split(inputs, len(inputs) // BATCH)])


@functools.cache
def denoiser() -> nnx.Module:
    return sj.models.pretrained_denoiser(DENOISER, SIGMA, dtype=DTYPE)


def denoised(train: sj.datasets.Split, parts: range, results: Path) -> sj.datasets.Split:
    """One noisy copy of each training image in these parts, denoised. Each part is kept."""
    images = []
    labels = []
    for part in parts:
        rows = slice(part * PART, (part + 1) * PART)
        path = results / f"denoised-{part}.safetensors"
        if not path.exists():
            start = time.perf_counter()
            clean = train.inputs[rows]
            noisy = clean + SIGMA * np.random.default_rng(part).standard_normal(clean.shape, "f")
            output = in_batches(denoiser(), noisy)
            write_atomically(path, safetensors.numpy.save({"images": output.astype(np.float16)}))
            error = np.sqrt(np.mean((output - clean) ** 2))
            seconds = time.perf_counter() - start
            print(f"Part {part}: a pixel is off by {error:.4f}, {seconds:.0f} s", flush=True)
        images.append(safetensors.numpy.load_file(path)["images"].astype(np.float32))
        labels.append(train.labels[rows])
    return sj.datasets.Split(np.concatenate(images), np.concatenate(labels))


def augment(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Mirrors half of the images, and shifts each by up to two pixels."""
    padded = np.pad(images, ((0, 0), (2, 2), (2, 2), (0, 0)), "reflect")
    tops, lefts = rng.integers(5, size=(2, len(images)))
    moved = []
    for image, top, left in zip(padded, tops, lefts, strict=True):
        direction = rng.choice([1, -1])
        moved.append(image[top : top + 32, left : left + 32][:, ::direction])
    return np.stack(moved)


def is_trained(path: tuple, _: nnx.Variable) -> bool:
    return path[0] in ("norm", "head") or (path[0] == "blocks" and int(path[1]) >= FROZEN)


def rate_of(path: tuple) -> float:
    return HEAD_RATE if path[0].key == "head" else RATE


def train_epoch(model: sj.models.ViT, data: sj.datasets.Split, epoch: int, epochs: int) -> None:
    """Adam starts afresh and warms up in each epoch, so the weights are all that a resume needs."""
    steps = len(data.labels) // BATCH
    rng = np.random.default_rng(epoch)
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
        updates = jax.tree.map_with_path(lambda path, update: rate_of(path) * update, updates)
        return optax.apply_updates(weights, updates), state, value

    state = optimizer.init(weights)
    losses = []
    start = time.perf_counter()
    for rows in rng.permutation(len(data.labels)).reshape(steps, BATCH):
        batch = augment(data.inputs[rows], rng), data.labels[rows]
        weights, state, value = step(weights, state, fixed, batch)
        losses.append(float(value))
        if len(losses) % 25 == 0:
            mean = np.mean(losses[-25:])
            seconds = time.perf_counter() - start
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
            model = sj.models.load(path, dtype=DTYPE).model
            continue
        train_epoch(model, data, epoch, options.epochs)
        sj.models.save(path, model, sj.Gaussian(SIGMA))
        accuracy = np.mean(in_batches(model, held_out.inputs).argmax(-1) == held_out.labels)
        print(f"Epoch {epoch + 1}: {accuracy:.1%} right on denoised validation images", flush=True)
    return model


def recipe(options: argparse.Namespace) -> str:
    return f"dinov2-{options.parts * PART}x{options.epochs}"
