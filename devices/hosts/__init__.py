"""One job on several hosts: finding them, their rendezvous, and noticing when one is lost.

The arrays go through the back end's own collectives, never through here. May import `conf` and
`ropeway`'s small shared modules. Only `xla` imports JAX.
"""
