"""Reading and writing checkpoints: whole, or not at all."""
