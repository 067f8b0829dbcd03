"""Tables that compare runs.

`results.py` is the only file that asks a run for its figures, and the others work with the `Result`
that it gives. `grouping.py` arranges results by method and sigma, with the help of `sigmas.py`.
`seeds.py`, `ceilings.py` and `pairing.py` see to it that like is compared with like. `figures.py`
computes the figures, `report.py` puts them into cells, and `tables.py` prints those.
"""
