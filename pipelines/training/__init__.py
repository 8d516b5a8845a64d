"""The state, the pure step and the loop, with evaluation beside them.

May import `data` and `devices`. It reports through events, and knows nothing of tracking.
"""
