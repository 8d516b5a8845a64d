"""The launchers, which start workers here or on a cluster, and the code that workers run.

In the leader, the `pool` makes calls through a `launcher`: `local`, `ray` or `slurm`, of which the
last two share `remote`. In a worker, `work` takes the call, `preflight` answers questions about a
job, and `placement` keeps the device open.

Of the rest of `scheduling`, this package may import only `runner`.
"""
