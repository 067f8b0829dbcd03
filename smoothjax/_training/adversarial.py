"""Losses that search for adversarial inputs, and so take the model instead of its logits.

Each follows its paper and its authors' code. The search runs a copy of the model in evaluation
mode, and only the passes that the loss is taken on run in training mode.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from smoothjax._data.admitting import admitted
from smoothjax._noise.base import Noise
from smoothjax._noise.by_feature import is_clean
from smoothjax._program.modules import Model
from smoothjax._sampling.keys import as_key, fold_in, input_keys
from smoothjax._training.attack import attack, into_ball, unit_vectors
from smoothjax._training.losses import checked
from smoothjax._training.noisy import Noised, logits_of, noisy_copies
from smoothjax._validation import Context, check_count, check_inputs, check_positive


def smoothmix_loss(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    labels: ArrayLike,
    noise: Noise,
    *,
    context: Context = None,
    num_samples: int = 2,
    num_steps: int = 4,
    step_size: float = 0.5,
    weight: float = 5.0,
    one_step: bool = False,
    clip: tuple[float, float] | None = None,
    strength: ArrayLike = 1.0,
) -> jax.Array:
    """SmoothMix: lower confidence on the way to an adversarial input (Jeong et al., 2021).

    `attack`, with no bound on its distance, finds an adversarial input. A point is then drawn on
    the first half of the way there. Its label is a mixture of the input's mean softmax and the
    uniform distribution: the further along the point is, the more uniform. The loss is the
    cross-entropy of the noisy copies plus the KL divergence from that mixture. As in the authors'
    code, the second term counts only where the mean softmax picks the label, and gradients also
    flow through the mixture.

    Pass it to `fit` as `loss`. The first five arguments are those of `attack`.

    Args:
        context: Data of each input that is neither noised nor moved, as in `certify`.
        num_samples: The noisy copies of each input. All passes use the same noise.
        num_steps: The paper's T, the steps of the attack.
        step_size: The paper's alpha, the l2 length of each step.
        weight: The paper's eta, for the second term.
        one_step: Whether the input after the attack's first step takes the place of the clean one.
        clip: The least and the greatest value of a feature, such as `(0, 1)` for images.
        strength: Scales `weight` and the move of `one_step`. `fit` raises it during its warm-up.

    Returns:
        A value for each input.
    """
    check_positive("step_size", step_size, or_zero=True)
    start = check_inputs(admitted(model, inputs))

    def walk(steps: int) -> jax.Array:
        return attack(
            key,
            model,
            start,
            labels,
            noise,
            radius=steps * step_size,  # So the ball never holds it back.
            step_size=step_size,
            num_steps=steps,
            num_samples=num_samples,
            clip=clip,
            context=context,
        )

    def log_softmax_at(points: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = Noised.of(key, model, points, noise, num_samples, context).logits(points)
        logits, is_label = checked(logits, labels, 1, "smoothmix_loss")
        return jax.nn.log_softmax(logits), is_label

    far = walk(check_count("num_steps", num_steps))
    near = start
    if one_step:
        near = start + strength * (walk(1) - start)
    share = _uniform(key, len(start), 1) / 2  # Of the way from `near` to `far`.
    log_p, is_label = log_softmax_at(near)
    between = near + share.reshape(-1, *[1] * (start.ndim - 1)) * (far - near)
    log_between, _ = log_softmax_at(between)

    mean_softmax = jnp.exp(log_p).mean(1)
    num_classes = mean_softmax.shape[1]
    mixture = (1 - share) * mean_softmax + share / num_classes
    is_right = mean_softmax.argmax(1) == is_label[:, 0].argmax(1)
    mixing = jnp.where(is_right, _divergence(mixture, log_between).mean(1), 0)
    cross_entropy = -log_p.sum(-1, where=is_label).mean(1)
    return cross_entropy + strength * weight * mixing


def catrs_loss(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    labels: ArrayLike,
    noise: Noise,
    *,
    context: Context = None,
    num_samples: int = 4,
    radius: float = 1.0,
    num_steps: int = 4,
    weight: float = 1.0,
    teacher: Model | None = None,
) -> jax.Array:
    """CAT-RS: hard inputs learn from easy noise, and easy ones from hard (Jeong et al., 2023).

    Of `m` noisy copies, a share `p` is right. A number `K` is drawn from the binomial distribution
    of `m` and `p`, and raised to 1 if it is 0. The first term is the sum of the `K` smallest
    cross-entropies, over `m`. Where `K = m`, a second term is added. Each copy's noise is moved, by
    projected gradient ascent that keeps its mean and its spread, to raise the KL divergence from a
    soft label. The term is the largest of these divergences.

    Pass it to `fit` as `loss`. The first five arguments are those of `attack`.

    Args:
        context: Data of each input that is neither noised nor moved, as in `certify`.
        num_samples: The paper's M, the noisy copies of each input.
        radius: The paper's epsilon, the l2 distance by which each copy's noise may move.
        num_steps: The paper's T. Each step has the length `2 * radius / num_steps`.
        weight: The paper's lambda, for the second term.
        teacher: The model whose mean softmax on the copies is the soft label. By default it is
            `model` itself. The authors' code takes soft labels from a model that was trained with
            `gaussian_loss`. No gradient flows through them.

    Returns:
        A value for each input.
    """
    check_positive("radius", radius, or_zero=True)
    start = check_inputs(admitted(model, inputs))
    copies = noisy_copies(key, start, noise, num_samples)
    logits, is_label = checked(logits_of(model, copies, context), labels, 1, "catrs_loss")

    guide = logits if teacher is None else logits_of(teacher, copies, context, frozen=True)
    soft_labels = jax.lax.stop_gradient(jax.nn.softmax(guide.astype(logits.dtype)).mean(1))
    worst = _worst_copies(model, start, copies, noise, soft_labels, radius, num_steps, context)
    log_worst = jax.nn.log_softmax(logits_of(model, worst, context).astype(logits.dtype))

    share_right = (logits.argmax(-1) == is_label.argmax(-1)).mean(1, keepdims=True)
    binomial = (_uniform(key, len(start), num_samples) < share_right).sum(1)
    num_kept = jnp.maximum(binomial, 1)
    entropies = jnp.sort(-jax.nn.log_softmax(logits).sum(-1, where=is_label), 1)
    is_kept = np.arange(num_samples)[None] < num_kept[:, None]
    easiest = jnp.where(is_kept, entropies, 0).mean(1)
    hardest = jnp.where(num_kept == num_samples, _divergence(soft_labels, log_worst).max(1), 0)
    return easiest + weight * hardest


def _worst_copies(
    model: Model,
    inputs: jax.Array,
    copies: jax.Array,
    noise: Noise,
    soft_labels: jax.Array,
    radius: float,
    num_steps: int,
    context: Context,
) -> jax.Array:
    """Copies near the given ones, on which the model is furthest from the soft labels."""
    num_steps = check_count("num_steps", num_steps)
    inputs, copies = jax.lax.stop_gradient((inputs, copies))
    # Each copy's noise is a row, and moves on its own.
    first = (copies - inputs[:, None]).reshape(copies.shape[0] * copies.shape[1], -1)
    is_noisy = ~is_clean(noise, copies.shape).reshape(first.shape)
    first_mean = first.mean(1, keepdims=True, where=is_noisy)
    first_spread = first.std(1, keepdims=True, where=is_noisy)

    def copies_with(offsets: jax.Array) -> jax.Array:
        return inputs[:, None] + offsets.reshape(copies.shape)

    def total_divergence(offsets: jax.Array) -> jax.Array:
        logits = logits_of(model, copies_with(offsets), context, frozen=True)
        log_q = jax.nn.log_softmax(logits.astype(soft_labels.dtype))
        return _divergence(soft_labels, log_q).sum()

    offsets = first
    stride = 2 * radius / num_steps
    for _ in range(num_steps):
        gradient = jnp.where(is_noisy, jax.grad(total_divergence)(offsets), 0)
        delta = offsets - first + stride * unit_vectors(gradient)
        offsets = first + into_ball(delta, radius)
        # The moved noise keeps the mean and the spread that it was drawn with.
        centred = offsets - offsets.mean(1, keepdims=True, where=is_noisy)
        spread = offsets.std(1, keepdims=True, where=is_noisy)
        offsets = first_mean + centred * first_spread / jnp.where(spread > 0, spread, 1)
        offsets = jnp.where(is_noisy, offsets, 0)
    return jax.lax.stop_gradient(copies_with(offsets))


def _divergence(p: jax.Array, log_q: jax.Array) -> jax.Array:
    """The KL divergence from each input's `p` to each of its copies: `[batch, samples]`."""
    log_p = jnp.log(jnp.maximum(p, 1e-30))
    return jnp.sum(p[:, None] * (log_p[:, None] - log_q), -1)


def _uniform(key: jax.Array, num_inputs: int, count: int) -> jax.Array:
    """Uniform numbers, `[inputs, count]`, that are independent of the noise."""
    keys = as_key(fold_in(input_keys(key, num_inputs), np.uint32(0)))
    return jax.vmap(lambda key: jax.random.uniform(key, (count,), jnp.float32))(keys)
