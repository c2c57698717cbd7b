"""Doing it: batches, steps, the optimiser and validation."""
