"""The matrix product, for every processor and every type of number, in decoding and in training.

It computes out[M, N] = a[M, K] b[N, K]^T and takes (M, N, K) as its `shape`. In a linear layer, `a` is
the input and `b` the weight: M counts the tokens, N the outputs and K the inputs.

    processors.py   what each processor has, as a record
    dots.py         the instructions that those records name
    packed.py       how the operands lie in memory
    tile.py         the innermost loop, generated from a record
    selecting.py    this processor's record, once its tiles have passed a check
    multiply.py     the loops around the tile
"""
