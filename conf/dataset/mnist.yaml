_target_: ropeway.pipelines.data.readers.mnist.mnist
path: null  # a folder with the four IDX files; null downloads them once
