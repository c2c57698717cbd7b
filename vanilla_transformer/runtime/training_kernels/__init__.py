"""The kernels of a training step. backends/stand_ins/ makes torch functions of them.

A kernel gets its arrays as named tuples of addresses. They are flat, as `prange` takes no nested tuples.
It cuts its work into parts, one for each thread, and calls a routine of the same name for each part.
"""
