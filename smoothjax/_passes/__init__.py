"""Passes, each a function from a program to a program, and the analyses that say where one is safe.

`_program/rewriting.py` says how to write one, and `_backend/compilation.py` chooses which run.
"""
