"""What `devices --check` runs on a device, without a download and without a tracked run.

It stands below the command line, and may import all that the scheduler does.
"""
