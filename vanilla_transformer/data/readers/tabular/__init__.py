"""Corpora in rows and columns."""
