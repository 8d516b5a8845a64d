"""What happens to a dataset once its `_target_` has returned, also if that is a user's own.

`given` makes it a `Source`, in which `items` reads a dataset with `__getitem__` as arrays. `checks`
then checks the arrays, and has `inputs` and `labels` propose the fields that a reader has not.
Nothing here imports the rest of `readers`.
"""
