"""Models made of *stages*, in which cheap ones answer most rows.

`rule` says which stage answers a row. `cascade` is the public model, which follows that rule with
every stage on every row. `routing` is its voter, which runs a later stage only on the rows that
reach it, and keeps those in `queues`. `margins` chooses the margins from data.
"""
