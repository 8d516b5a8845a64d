_target_: ropeway.pipelines.data.readers.npz.load
path: ???  # a .npz file, or a folder of .npy files
