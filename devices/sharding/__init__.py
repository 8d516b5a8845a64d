"""The code behind `parallel=fsdp`, which gives each replica only a shard of the state.

`layout` says how an array is sharded, `values` holds the collectives, and `transform` applies them
to a traced step. Nothing here knows of models, optimizers or back ends.
"""
