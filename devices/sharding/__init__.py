"""`parallel=fsdp`: the state cut into a shard for each replica, and any step made to run on those.

`layout` says how an array is cut, `values` holds the collectives, and `transform` applies them to
a traced step. Nothing here knows of models, optimizers or back ends.
"""
