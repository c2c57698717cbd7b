"""Triton kernels for all but the matrix products, which cuBLAS does best.

Capitals name what is fixed when a kernel is compiled. Sizes that change from batch to batch are never among
them, so a model compiles each kernel once.
"""
