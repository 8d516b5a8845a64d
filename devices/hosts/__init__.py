"""One job on several hosts: finding them, calling the roll, and noticing when one is lost.

The arrays go through the back end's own collectives, never through here.
"""
