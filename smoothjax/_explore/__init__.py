"""A widget for notebooks, in which one input of a model is inspected at a time."""
