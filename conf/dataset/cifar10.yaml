_target_: ropeway.pipelines.data.readers.cifar.cifar10
path: null  # the archive or folder of the dataset's binary version; null downloads it once
