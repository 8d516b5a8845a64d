"""The back end for Intel's OpenVINO, which runs the neutral graph in this process.

May import `graph` and the shared modules of `devices`. `target` imports OpenVINO only when the
device is opened.
"""
