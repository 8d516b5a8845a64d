"""What parent runs hold: a sweep's `leaderboard` with its plots, and a pipeline's `lineage`.

Of the rest of `scheduling`, this package imports `graph` and `ranking`.
"""
