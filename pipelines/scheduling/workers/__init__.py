"""Jobs in other processes, here or on a cluster: the launchers, and what a worker does.

Of the scheduler it may import only `runner`.
"""
