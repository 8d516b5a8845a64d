"""PyTorch modules as NNX modules: exported once to a graph, which is then replayed in JAX.

Only `exporting`, `watching` and `published` need PyTorch. A stored graph runs without it.
"""
