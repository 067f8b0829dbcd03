"""How fast certification is. `python -m benchmarks.speed` runs the main comparison, `table`."""
