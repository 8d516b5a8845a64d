"""The translation of any step into a small neutral graph, for back ends that JAX does not have.

A jaxpr is inlined, rare primitives are rewritten into a core of some forty operators, and what
depends only on a step's shared values is left to the host. May import the shared modules of
`devices`, but no particular back end.
"""
