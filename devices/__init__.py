"""Where a pure function runs: the `Target` protocol, and one implementation for each back end.

Knows nothing of models or pipelines. Vendors' libraries are imported late.
"""
