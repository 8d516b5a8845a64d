_target_: ropeway.pipelines.data.readers.idx.load
path: ???  # a folder of IDX files, named as MNIST's are
