_target_: ropeway.pipelines.data.idx.load
path: ???  # a folder of IDX files, named as MNIST's are
