"""Benchmarks. Run each from the root of the repository, as in `python -m benchmarks.speed`."""
