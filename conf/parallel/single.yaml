devices: 1
