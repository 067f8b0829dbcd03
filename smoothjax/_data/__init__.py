"""Inputs, labels and class names, as training and certification both take them."""
