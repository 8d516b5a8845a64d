devices: null  # the total number of devices over all hosts; null is every accelerator, or 2 virtual CPU devices per host
hosts: null  # the number of hosts; null reads it from Slurm, Open MPI or Ascend's rank table
