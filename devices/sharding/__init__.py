"""The code behind `parallel=fsdp`, which gives each replica only a shard of the state.

Start with `layout`, which says how an array is sharded. `values` holds the collectives, and
`transform` applies them to a traced step.

May import the shared modules of `devices`. Nothing here knows of models, optimizers or back ends.
"""
