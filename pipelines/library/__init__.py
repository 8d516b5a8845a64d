"""The implementation of `ropeway.run`, `sweep`, `runs` and `load`.

`calls` runs commands, and `model` is what `load` returns. This package
may import every package but `cli`.
"""
