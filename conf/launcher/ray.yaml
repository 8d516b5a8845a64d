_target_: ropeway.pipelines.scheduling.workers.ray.RayLauncher
address: ${oc.env:RAY_ADDRESS,null}  # HOST:PORT or auto; null starts a cluster on this machine
cpus: 1  # for each trial
gpus: 0
npus: 0
remote: true
retries: 3
