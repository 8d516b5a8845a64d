"""The implementation of `ropeway.run`, `sweep`, `runs` and `load`.

It stands beside the command line, and may import every package but `cli`.
"""
