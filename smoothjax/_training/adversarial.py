"""Losses that search for adversarial inputs, and so take the model instead of its logits."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from smoothjax._data.intake import admitted
from smoothjax._noise.base import Noise
from smoothjax._program.modules import Model
from smoothjax._sampling.keys import as_key, fold_in, input_keys
from smoothjax._training.attack import attack, length_of, unit_vectors
from smoothjax._training.losses import checked
from smoothjax._training.noisy import Noised, frozen_logits, logits_of, noisy_copies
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

    `attack`, with no bound on its distance, finds an adversarial input. A random point on the
    first half of the way there is taught a mixture, in the same proportion, of the input's mean
    softmax and the uniform distribution. The loss is the cross-entropy of the noisy copies plus
    the KL divergence from that mixture. As in the authors' code, the second term counts only where
    the mean softmax picks the label, and gradients also flow through the mixture.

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
            key, model, start, labels, noise, radius=steps * step_size, step_size=step_size,
            num_steps=steps, num_samples=num_samples, clip=clip, context=context,
        )  # fmt: skip

    def log_softmax(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = Noised.of(key, model, x, noise, num_samples, context).logits(x)
        logits, is_label = checked(logits, labels, 1, "smoothmix_loss")
        return jax.nn.log_softmax(logits), is_label

    far = walk(check_count("num_steps", num_steps))
    near = start + strength * (walk(1) - start) if one_step else start
    share = _uniform(key, len(start), 1) / 2
    log_p, is_label = log_softmax(near)
    log_mixed, _ = log_softmax(near + share.reshape(-1, *[1] * (start.ndim - 1)) * (far - near))
    mean = jnp.exp(log_p).mean(1)
    mixture = (1 - share) * mean + share / mean.shape[1]
    right = mean.argmax(1) == is_label[:, 0].argmax(1)
    mixing = jnp.where(right, _divergence(mixture, log_mixed).mean(1), 0)
    return -log_p.sum(-1, where=is_label).mean(1) + strength * weight * mixing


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
    guide = logits if teacher is None else frozen_logits(teacher, copies, context)
    soft = jax.lax.stop_gradient(jax.nn.softmax(guide.astype(logits.dtype)).mean(1))
    worst = _worst_noise(model, start, copies, soft, radius, num_steps, context)
    log_worst = jax.nn.log_softmax(logits_of(model, worst, context).astype(logits.dtype))

    right = (logits.argmax(-1) == is_label.argmax(-1)).mean(1, keepdims=True)
    kept = jnp.maximum((_uniform(key, len(start), num_samples) < right).sum(1), 1)
    entropies = jnp.sort(-jax.nn.log_softmax(logits).sum(-1, where=is_label), 1)
    easiest = jnp.where(np.arange(num_samples)[None] < kept[:, None], entropies, 0).mean(1)
    return easiest + weight * jnp.where(kept == num_samples, _divergence(soft, log_worst).max(1), 0)


def _worst_noise(
    model: Model,
    inputs: jax.Array,
    copies: jax.Array,
    soft: jax.Array,
    radius: float,
    num_steps: int,
    context: Context,
) -> jax.Array:
    """Copies near the given ones, on which the model is furthest from the soft labels."""
    steps = check_count("num_steps", num_steps)
    inputs, copies = jax.lax.stop_gradient((inputs, copies))
    first = (copies - inputs[:, None]).reshape(copies.shape[0] * copies.shape[1], -1)
    mean, spread = first.mean(1, keepdims=True), first.std(1, keepdims=True)

    def place(offsets: jax.Array) -> jax.Array:
        return inputs[:, None] + offsets.reshape(copies.shape)

    def distance(offsets: jax.Array) -> jax.Array:
        logits = frozen_logits(model, place(offsets), context).astype(soft.dtype)
        return _divergence(soft, jax.nn.log_softmax(logits)).sum()

    offsets = first
    for _ in range(steps):
        delta = offsets - first + 2 * radius / steps * unit_vectors(jax.grad(distance)(offsets))
        length = length_of(delta)
        offsets = first + delta * jnp.where(length > radius, radius / length, 1)
        centred, now = offsets - offsets.mean(1, keepdims=True), offsets.std(1, keepdims=True)
        offsets = mean + centred * spread / jnp.where(now > 0, now, 1)
    return jax.lax.stop_gradient(place(offsets))


def _divergence(p: jax.Array, log_q: jax.Array) -> jax.Array:
    """The KL divergence from each input's `p` to each of its copies: `[batch, samples]`."""
    log_p = jnp.log(jnp.maximum(p, 1e-30))
    return jnp.sum(p[:, None] * (log_p[:, None] - log_q), -1)


def _uniform(key: jax.Array, num_inputs: int, count: int) -> jax.Array:
    """Uniform numbers, `[inputs, count]`, that are independent of the noise."""
    keys = as_key(fold_in(input_keys(key, num_inputs), np.uint32(0)))
    return jax.vmap(lambda key: jax.random.uniform(key, (count,), jnp.float32))(keys)
