"""Everything between the command line and a device.

Imports run one way. Each of these may import only those after it: `cli`; `sweeps` and `comparison`;
`scheduling`; `workers`; `runner`; `stages`; `serving`; `assembly`; `weights`, `tracking` and
`refusals`; `training`; `tasks`; `data`; the other modules here; then `models`, `devices` and
`conf`. As an exception, `training` may not import `conf` or `terminal`.
"""
