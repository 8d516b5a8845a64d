_target_: ropeway.pipelines.scheduling.workers.slurm.SlurmLauncher
partition: null  # the Slurm partition; null is the cluster's default
minutes: 60  # each Slurm job's time limit; a trial that needs longer resumes in a new job
cpus: 1  # CPUs per trial
gpus: 0  # GPUs per trial
npus: 0  # NPUs per trial, requested as the generic resource (GRES) npu
memory: null  # memory per job, such as 16G; null is the cluster's default
options: {}  # extra sbatch options, such as +launcher.options.account=NAME
remote: true
retries: 10
