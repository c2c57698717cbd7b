"""Faster code that stands in for a part of the model during one forward pass."""
