"""What Ropeway asks of the machine: files, processes, signals, memory for a cache, and downloads.

Each file can be read alone, and none knows of experiments. May import `reports`, `devices` and
`ropeway`'s small modules.
"""
