"""The CPU's native kernels, which XLA calls through `jax.ffi`.

`library` compiles and loads the C++ files, `convolution`, `pooling` and `batch_norm` give them
their gradients, and `rewrite` puts them into a traced forward pass.
"""
