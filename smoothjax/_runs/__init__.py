"""Certifying data sets, and the logs that keep the results."""
