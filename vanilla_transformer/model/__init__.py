"""The model. Start with transformer.py.

The paper:                  transformer, attention, embedding, scope, loss, search, configuration
Hugging Face's interfaces:  modeling, and the files named hf_*
Running the search:         decoding, steps, backend, probing, watching

This folder is copied into checkpoints, so it stays flat and imports only its siblings.
"""
