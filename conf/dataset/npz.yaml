_target_: ropeway.pipelines.data.readers.npz.load
path: ???  # a .npz file, or a folder of .npy files
ignore_label: null  # the value of the pixels that do not count, where the labels are masks
