"""Everything between the command line and a device.

Imports run one way: cli, sweeps, staging, workers, runner, stages, serving, training and tracking,
then data.
"""
