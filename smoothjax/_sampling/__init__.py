"""The one loop that runs a model on noisy copies of its inputs."""
