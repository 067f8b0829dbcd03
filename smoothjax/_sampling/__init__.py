"""The engine: the one loop that runs a model on noisy copies of its inputs.

It has three partners, and knows nothing else of a call. A `Question` says which samples are needed.
`NoisyRows` makes them. A `Voter` runs the model on them. `engine.advance` is the place to start.

These terms recur in the package:

- A *row* is one noisy copy in a batch. Its *position* is its number among its input's samples.
- A *slot* holds one input while it is sampled. The engine's arrays have an entry for each slot.
- A *ticket* names a row by its slot and its position, which is all that its noise depends on.
- A *stretch* is a run of an input's samples. The *look* at its end decides whether to go on.
- A *call* runs the model on one batch of rows, on every replica.
- A *replica* is a group of devices that holds one whole copy of the model.
- A *round* is a group of calls whose rows are planned together. An input's *quota* is the number
  of its rows that are still to run in the round.
- A row *runs ahead* if it belongs to a later stretch than the one that its input is in.
- A *block* is one call's worth of positions, whose noise is drawn once if inputs share it.
- A *slice* is as much of the loop as runs before control returns to Python.
- A *reading* is what a tally keeps of one row's output, such as the class that it votes for.
- The *findings* on an input are its *totals*, such as the votes for each class, and the *notes*
  that the question keeps besides, such as the class that it has chosen.
- A voter's *record* of an input is whatever the voter itself must remember about it.
"""
