"""Finds out what a model computes, by running its code on symbols in the place of tensors."""
