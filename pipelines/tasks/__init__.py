"""What is being learnt: `task.py` has the interface, and each built-in task has a file.

May import `data`, and nothing of training, the config or tracking.
"""
