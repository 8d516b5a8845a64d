"""Everything between the command line and a device.

Imports run one way. Each layer may import only the layers below it:

    cli, library
    launch, check
    scheduling, comparison
    stages
    serving
    assembly
    trained, tracking
    training
    tasks
    data
    system
    reports
    models, devices, migrations
    conf

In addition, `training` may import neither `conf` nor `reports`.
"""
