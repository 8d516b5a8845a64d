"""Pipelines of several stages: a parent run, and for each stage a job that runs or is reused.

The stages run in workers, so nothing is computed here. May import `workers` and the layers below
it, but not `sweeps`, `comparison` or `cli`.
"""
