"""PyTorch modules as NNX modules: exported once to a graph, which is then replayed in JAX.

Start with `graph.py`, the data between the two halves:

- With PyTorch: `adapter` wraps a module, `exporting` makes its graph, and `watching` runs it for
  comparison. `published` and `libraries` build the modules of `model=torch`. `internals` has all
  that these use of PyTorch's private API.
- Without PyTorch: `module` replays a graph, with Flax's `layers`, the table of `operators`, and
  images in the `layout` that the kernels want.
"""
