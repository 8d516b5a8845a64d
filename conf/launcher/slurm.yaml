_target_: ropeway.pipelines.scheduling.workers.slurm.SlurmLauncher
partition: null
minutes: 60  # for each job; a trial that needs longer goes on in the next
cpus: 1  # for each trial
gpus: 0
npus: 0  # as the generic resource npu
memory: null  # such as 16G
options: {}  # more for sbatch: +launcher.options.account=NAME
remote: true
retries: 10
