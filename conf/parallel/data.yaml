devices: null  # null takes every accelerator, or makes 2 devices on a CPU
