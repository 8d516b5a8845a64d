"""Running one job on several hosts: finding them, connecting them, and noticing a lost one.

Start with `finding`, and then `rendezvous`. Arrays travel through the back end's own collectives,
never through this package. May import `conf` and `ropeway`'s small shared modules, but not JAX.
"""
