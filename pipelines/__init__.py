"""Everything between the command line and a device.

Imports run one way. Each layer may import only the layers below it:

    library
    cli
    scheduling, comparison
    stages
    serving
    assembly
    weights, tracking, refusals, footprint
    training
    tasks
    data
    the other modules here
    models, devices
    conf

In addition, `training` may not import `conf` or `terminal`.
"""
