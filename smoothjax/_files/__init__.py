"""Atomic writes, versioned formats and locks."""
