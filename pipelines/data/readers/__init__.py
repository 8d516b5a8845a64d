"""The dataset readers: one module for each kind of dataset, and what they share.

May import the rest of `data`, and whatever that may. Nothing here unpickles.
"""
