_target_: ropeway.pipelines.data.readers.cifar.cifar10
path: null  # the binary version's archive or folder; null downloads it once
