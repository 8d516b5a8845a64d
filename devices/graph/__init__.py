"""Any step as a small neutral graph, for back ends that JAX does not have.

A jaxpr is inlined, rare primitives are rewritten into a core of some forty operators, and what
depends only on a step's shared values is left to the host. Knows no particular back end.
"""
