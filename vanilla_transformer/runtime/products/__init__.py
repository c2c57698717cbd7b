"""Matrix products, one for each way in which the weights are stored.

Each computes out[M, N] = a[M, K] b[N, K]^T and takes (M, N, K) as its `shape`. In a linear layer, `a` is
the input and `b` the weight: M counts the tokens, N the outputs and K the inputs.

A tile is a small rectangle of the output whose sums stay in registers while a loop runs along K.
The work is cut into `parts` for the threads, and one call computes the one numbered `part`.
"""
