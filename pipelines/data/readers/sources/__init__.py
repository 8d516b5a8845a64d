"""What happens to a dataset once its `_target_` has returned, also if that is a user's own.

`items` reads a dataset with `__getitem__` as arrays. `inputs` and `labels` propose the fields that
a reader has not. Nothing here imports the rest of `readers`.
"""
