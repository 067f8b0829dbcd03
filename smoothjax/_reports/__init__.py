"""Tables that compare runs.

Only `results.py` and `estimated.py` ask for figures, and the other files work with the `Result`
that they give. `converted.py` gives one in another unit.
`grouping.py` arranges results by method and sigma, with the help of `sigmas.py`.
`seeds.py`, `ceilings.py` and `pairing.py` see to it that like is compared with like. `figures.py`
computes the figures, `report.py` lays them out in rows, `cell_text.py` rounds them, and
`tables.py` prints them.
"""
