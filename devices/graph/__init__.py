"""The translation of any step into a small neutral graph, for back ends that JAX does not have.

A jaxpr is inlined, and rare primitives are rewritten into a core of about forty operators. Values
that depend only on a step's shared values are computed on the host. Large operations, such as batch
norm, stay single nodes where the back end has them. These are the "whole operators".

Start with `ir`, which lists the operators, and `translate`, which takes a step through the rest:

1. `recognition` and `layers` find whole operators in the forward pass. `whole`, `normalisation` and
   `attention` define them.
2. `inline` flattens the jaxpr, and applies `rewrites` to it.
3. `builder` makes the nodes. `layout` then removes transposes, and `buffers` joins the state.

May import the shared modules of `devices`, but no particular back end.
"""
