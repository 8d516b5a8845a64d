"""The dataset readers: a module for each kind of dataset, and their shared code.

This package may import the rest of `data`, and whatever `data` may import. No reader unpickles.
"""
