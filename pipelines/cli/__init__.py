"""The command line: flags, subcommands and exit codes.

May import every other package. JAX and MLflow are loaded only once there is work for them.
"""
