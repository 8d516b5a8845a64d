"""The kinds of work that a pipeline names, and their reports.

This is where training meets tracking. May import both, and everything beneath them.
"""
