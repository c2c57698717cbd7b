"""Speed from outside the model. choice.py decides what runs; all of it follows the model's own code."""
