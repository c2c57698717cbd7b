"""The Python side of decoding on the kernels: it owns their memory, and checks what goes into it."""
