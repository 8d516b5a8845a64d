"""What a run was made from, and whether any of that has changed since.

A job is reused only if nothing that it used has changed. Start with `recording`, which logs all of
that on a run. While a job runs, `watch` sees what the user's code loads and reads:

    What is used            Is noted in  Is stored, and compared later, by
    modules                 imports      code, by their hashes, and source, by their definitions
    files, variables, runs  reads        dependencies
    variables in settings   the config   variables

`concealing` hashes what may be a secret. This package may import the rest of `tracking`.
"""
