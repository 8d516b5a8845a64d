"""The running of jobs in other processes, here or on a cluster, and the reuse of earlier runs.

Sweeps and pipelines of several stages both use it. May import `runner` and the layers below it, but
not `scheduling`, `sweeps`, `comparison` or `cli`.
"""
