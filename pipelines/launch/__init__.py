"""From overrides to a command that has run, for both the command line and the Python API.

`commands` composes a command, `running` carries it out with tracking, and `process` turns what goes
wrong into one message. May import `scheduling` and the layers below it.
"""
