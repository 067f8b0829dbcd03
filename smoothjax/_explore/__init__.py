"""A widget for notebooks, in which one input of a model is inspected at a time.

`explore.py` checks the arguments, `subject.py` computes, `panels.py` draws, and `widget.py` has the
controls. The last two need the `examples` extra, and are imported only when the widget opens.
"""
