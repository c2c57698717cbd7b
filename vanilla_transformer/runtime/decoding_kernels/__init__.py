"""The kernels of a search. machine_code.py compiles them."""
