"""Pointers and short vectors for Numba, whose own vectorizer will not keep a tile of sums in registers."""
