"""How anything is shown: on the `terminal`, in the `formats` of a file, and as a picture.

`canvas` and `charts` draw with Pillow, for the pictures that a short run must not wait for. All
others are a Matplotlib `formats.figure`, which users' code gets too.

What is shown is decided by the `reports` of `tasks`, `stages` and `scheduling`. May import `conf`.
"""
