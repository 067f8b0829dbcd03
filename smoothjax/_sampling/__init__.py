"""The one loop that runs a model on noisy copies of its inputs.

These terms recur in the package:

- A *row* is one noisy copy in a batch. Its *owner* is the input that it is a copy of.
- A *slot* of the engine holds one input and its progress. A `Slot` of a program holds one value.
- A *stage* is a run of an input's samples. The *look* at its end decides whether to go on.
- A *round* is a group of model calls whose rows are planned together.
- A *slice* is as much of the loop as runs before control returns to Python.
- A *replica* is a group of devices that holds one whole copy of the model.
"""
