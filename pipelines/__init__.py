"""Everything between the command line and a device.

Imports run one way: cli, sweeps, scheduling, workers, runner, stages, serving, assembly, weights,
training, tasks, then data. Tracking stands beside the core, which does not know of it.
"""
