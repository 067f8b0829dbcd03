"""A widget for notebooks, in which one input of a model is inspected at a time.

- `explore.py` checks the arguments, and `same_inputs.py` that a run is of these inputs.
- `subject.py` certifies, `gradient.py` differentiates and `attacker.py` attacks. `exploration.py`
  is what the user takes away.
- `wording.py` puts the results in words. `panels.py`, `plane.py` and `column_table.py` draw them,
  on `canvas.py`, and `markup.py` makes HTML that follows the theme.
- `view.py` shows one model, `dials.py` and `picker.py` are the controls, `worker.py` is the thread
  that answers them, and `widget.py` joins these. `still.py` is what a saved notebook keeps.

What draws or has controls needs the `examples` extra, and is imported only when the widget opens.
"""
