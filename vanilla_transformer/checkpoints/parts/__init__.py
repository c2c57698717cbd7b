"""One reader for each part of a checkpoint. `checkpoints/loading.py` puts the parts together."""
