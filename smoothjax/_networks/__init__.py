"""The bundled Flax NNX networks, each with its preprocessing inside."""
