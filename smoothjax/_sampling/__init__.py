"""The one loop that runs a model on noisy copies of its inputs.

These terms recur in the package:

- A *row* is one noisy copy in a batch. Its *position* is its number among its input's samples.
- A *slot* holds one input while it is sampled. The engine's arrays have an entry for each slot.
- A *stage* is a run of an input's samples. The *look* at its end decides whether to go on.
- A *round* is a group of model calls whose rows are planned together. An input's *quota* is the
  number of its rows that are still to run in the round.
- A *block* is one model call's worth of positions, whose noise is drawn once if inputs share it.
- A *slice* is as much of the loop as runs before control returns to Python.
- A *replica* is a group of devices that holds one whole copy of the model.
- The *findings* on an input are its *totals*, such as the votes for each class, and the *notes*
  that the question keeps besides, such as the class that it has chosen.
"""
