"""Training and searching on an NVIDIA GPU, for a model whose trace has the paper's architecture."""
