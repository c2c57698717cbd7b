"""Runs a traced model on the CPU, without torch. Numba is imported only to compile the kernels, once."""
