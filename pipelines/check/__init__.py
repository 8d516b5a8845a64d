"""What `devices --check` runs on a device, without a download and without a tracked run.

`suite` runs the `trials` on the `cases`. This package may import all that the scheduler does.
"""
