"""The scripts that run in the vendor's Python, and the messages that they exchange with Ropeway.

They must run on Python 3.9. They may import NumPy, MindSpore and each other, but nothing else of
Ropeway.
"""
