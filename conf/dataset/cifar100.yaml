_target_: ropeway.pipelines.data.readers.cifar.cifar100
path: null  # the archive or folder of the dataset's binary version; null downloads it once
