"""Tracing a model into a program, and running that. Only this package knows JAX's primitives."""
