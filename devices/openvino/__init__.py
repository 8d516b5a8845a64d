"""Intel's OpenVINO, in this process: a table of lowerings from the graph, and a runner."""
