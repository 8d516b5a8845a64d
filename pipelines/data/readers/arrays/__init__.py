"""Datasets that are saved as whole arrays, for `idx`, `mnist` and `npz`.

`formats` reads one array of a file, and `splits` makes a `Source` of each split's arrays.
"""
