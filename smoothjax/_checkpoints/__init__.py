"""Checkpoints: a network with its weights, its preprocessing and its noise, in one file."""
