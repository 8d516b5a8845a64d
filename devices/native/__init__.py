"""The CPU's fast path: native kernels, which XLA calls through `jax.ffi`.

Start with `rewrite`, which puts the kernels into a traced forward pass. `library` compiles and
loads the C++ files, and `windows`, `products` and `batch_norm` give them their gradients. `fusion`
has faster forms in plain JAX, which need no compiler.

May import `graph` and the shared modules of `devices`.
"""
