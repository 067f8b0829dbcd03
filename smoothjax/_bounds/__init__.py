"""The mathematics: the Gaussian shift bound, and confidence bounds on a probability and a mean."""
