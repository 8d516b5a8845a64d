"""The tables and pictures with which the built-in tasks show their data and their results."""
