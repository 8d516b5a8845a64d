"""Everything between the command line and a device.

Imports run one way: cli, sweeps, runner, stages, training and tracking, data.
"""
