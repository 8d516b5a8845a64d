devices: null  # on all hosts together; null takes every accelerator, or 2 CPU devices a host
hosts: null  # null asks Slurm, Open MPI or the rank table, as do host_index and coordinator
