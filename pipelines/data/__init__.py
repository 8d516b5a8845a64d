"""Readers that return a `Source`, and the code that makes splits, batches and model inputs.

This package may import `conf` and the small modules of `pipelines`, such as `cache` and `terminal`,
but nothing of `tasks`, `training` or `tracking`. Only `loading`, `debugging` and `readers` see the
config.
"""
