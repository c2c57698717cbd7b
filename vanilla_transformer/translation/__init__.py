"""Translating with a trained checkpoint, and scoring the result."""
