"""The implementation of `ropeway.run`, `sweep`, `runs` and `load`.

It is the top layer, and may import every other package.
"""
