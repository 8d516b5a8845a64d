"""Readers that give a `Source`, and what turns one into splits, batches and model inputs.

Imports nothing of tasks, training or tracking. Only `loading` and `readers` see the config.
"""
