_target_: ropeway.pipelines.data.readers.npz.load
path: ???  # a .npz file, or a folder of .npy files
ignore_label: null  # if the labels are masks, the pixel value to ignore
