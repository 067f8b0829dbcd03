"""The noise families, each in a file: how it is drawn from random bits, and what it certifies.

A family never sees a key. The engine gives it two random words for each feature, so a sample does
not depend on how rows are batched. Stored logs are resumed with the same noise, so no change to a
`draw` may alter a single bit of its result.
"""
