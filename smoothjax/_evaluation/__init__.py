"""Whole data sets: runs, their logs and their reports."""
