"""Where a pure function runs: the `Target` protocol, and one implementation for each back end.

May import `conf` and `ropeway`'s small shared modules, but neither `models` nor `pipelines`.
Vendors' libraries are imported only when they are needed.
"""
