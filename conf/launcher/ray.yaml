_target_: ropeway.pipelines.scheduling.workers.ray.RayLauncher
address: ${oc.env:RAY_ADDRESS,null}  # the Ray cluster's address: HOST:PORT or auto; null starts a cluster on this machine
cpus: 1  # CPUs per trial
gpus: 0  # GPUs per trial
npus: 0  # NPUs per trial
remote: true
retries: 3
