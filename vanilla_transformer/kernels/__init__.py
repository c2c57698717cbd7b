"""CPU kernels, compiled by Numba on first use. Each is tested against the torch code that it replaces."""
