"""From the user's data to splits and batches: `readers` find it, and `fields` encode it.

`loading` joins the steps. This package may import `conf` and the small modules of `pipelines`, such
as `cache` and `terminal`, but nothing of `tasks`, `training` or `tracking`. Only `loading`,
`fitting`, `debugging` and `readers` see the config.
"""
