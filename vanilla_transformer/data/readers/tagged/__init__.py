"""Corpora in XML."""
