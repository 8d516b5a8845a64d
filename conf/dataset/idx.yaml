_target_: ropeway.pipelines.data.readers.idx.load
path: ???  # a folder of IDX files with MNIST-style names
