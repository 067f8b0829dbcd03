"""Noise families, one to a file: how each is drawn and what it certifies."""
