"""The comparison of stored runs over their seeds: grouping, statistical tests and reports.

May import `tracking` and the layers below it, but neither `cli` nor `sweeps`. Never starts JAX.
"""
