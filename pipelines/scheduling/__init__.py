"""Pipelines of several stages: a parent run, and for each stage a job that runs or is reused.

It leads, and computes nothing: the stages run in workers.
"""
