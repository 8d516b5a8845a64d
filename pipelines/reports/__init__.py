"""How anything is shown: on the terminal, as a table in a file, and as a picture.

What is shown is decided by the `reports` of `tasks`, `stages` and `scheduling`. May import `conf`.
"""
