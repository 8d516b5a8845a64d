"""The launchers, which start workers here or on a cluster, and the code that workers run.

Of the rest of `scheduling`, this package may import only `runner`.
"""
