"""PyTorch modules as models. `model.py` imports the rest, and PyTorch, when first needed."""
