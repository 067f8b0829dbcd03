"""What suits a backend: batch sizes, options for XLA, and rewritten programs."""
