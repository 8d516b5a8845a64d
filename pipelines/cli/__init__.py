"""The command line: flags, subcommands and exit codes.

Read `main` first. `subcommands` lists the other commands, each of which has a file.

May import every package but `library`. JAX and MLflow load only once there is work for them.
"""
