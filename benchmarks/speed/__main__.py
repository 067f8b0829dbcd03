"""Runs the main comparison."""

from benchmarks.speed.certify import main

main()
