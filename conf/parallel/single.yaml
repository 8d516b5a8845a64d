devices: 1
hosts: 1
