"""The points that a sweep tries: all of a `grid`, or those that Optuna draws in a `study`.

Start with `space`, which composes the job at each point. Of the rest of `scheduling`, this package
imports only `graph`.
"""
