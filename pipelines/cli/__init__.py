"""The command line: flags, subcommands and exit codes.

May import everything, but imports JAX and MLflow only once there is work for them.
"""
