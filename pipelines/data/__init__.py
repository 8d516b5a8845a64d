"""Readers that give a `Source`, and what turns one into splits, batches and model inputs.

May import `conf` and the small modules of `pipelines`, such as `cache` and `terminal`, but nothing
of `tasks`, `training` or `tracking`. Only `loading` and `readers` see the config.
"""
