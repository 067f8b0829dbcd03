"""The ways to run one traced model, so that no row's output depends on another row.

`choosing` picks the cheapest that is safe: `Proved`, `RowByRow` or `Audited`. A model that is made
of several others brings a voter of its own, as `composite` describes.
"""
