"""Differentiable radii, losses, attacks and the training loop. Nothing here certifies."""
