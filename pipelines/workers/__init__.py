"""Running jobs in other processes, here or on a cluster, and not running what has run before.

Sweeps and pipelines of several stages both stand on it. It may import the runner.
"""
