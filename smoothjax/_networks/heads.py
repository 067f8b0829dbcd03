"""The refusal to certify a network whose new head has not been trained.

A new head starts at zero, so that its first gradients do not disturb the pretrained layers below
it. Training may call such a network, since only certifying checks a demand.
"""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from smoothjax._guards.demands import demand
from smoothjax._noise.base import Noise
from smoothjax._validation import is_traced


def demand_trained(head: nnx.Module) -> None:
    """For the `__call__` of a network that may have a new head."""
    demand(functools.partial(_check_trained, jax.tree.leaves(head)))


def _check_trained(leaves: list[object], _: Noise) -> None:
    head = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    with jax.ensure_compile_time_eval():
        if head and not is_traced(head) and not any(map(jnp.any, head)):
            raise ValueError(
                "The network's head is all zeros, so every image would be class 0 at the largest "
                "radius. Train it first, with `train` or `fit`, and certify the model that those "
                "return."
            )
