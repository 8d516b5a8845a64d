"""Weights on disk: a run's weights file, checkpoints, and pretrained weights.

May import `training` and `data`, and nothing of tracking.
"""
