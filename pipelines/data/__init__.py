"""Readers that give a `Source`, and what turns one into splits, batches and model inputs.

May import `devices` and the terminal, and nothing of training or tracking.
"""
