"""The comparison of stored runs over seeds or folds: grouping, statistical tests and reports.

May import `tracking` and the layers below it, but neither `cli` nor `scheduling`. Never starts JAX.
"""
