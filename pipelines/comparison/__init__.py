"""Comparing stored runs over their seeds, with statistics that can be trusted.

May import tracking. Never starts JAX.
"""
