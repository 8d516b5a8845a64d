"""The command line: flags, subcommands and exit codes.

May import every package but `library`. JAX and MLflow load only once there is work for them.
"""
