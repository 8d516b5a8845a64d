"""What Ropeway asks of the machine: files, processes, signals, memory for a cache, and downloads.

Nothing here knows of experiments. May import `reports`, `devices` and `ropeway`'s small modules.
"""
