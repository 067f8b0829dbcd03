"""The mathematics: the Gaussian shift bound and binomial confidence bounds."""
