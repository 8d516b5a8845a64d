"""Everything between the command line and a device.

Imports run one way. Each of these may import only those after it: `cli`; `scheduling` and
`comparison`; `stages`; `serving`; `assembly`; `weights`, `tracking`, `refusals` and `footprint`;
`training`; `tasks`; `data`; the other modules here; then `models`, `devices` and `conf`. As an
exception, `training` may not import `conf` or `terminal`.
"""
