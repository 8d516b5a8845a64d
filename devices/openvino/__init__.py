"""The back end for Intel's OpenVINO, which runs the neutral graph in this process.

Start with `target`, which imports OpenVINO only when the device is opened. May import `graph` and
the shared modules of `devices`.
"""
