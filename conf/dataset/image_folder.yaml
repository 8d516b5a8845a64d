_target_: ropeway.pipelines.data.readers.image_folder.load
path: ???  # a folder for each class, maybe under train, val and test; or a manifest CSV
fit: pad  # how an image gets to dataset.image_size: pad, stretch or crop
channels: null  # 1 or 3; null is 1 if every training image is grey
encoding: null  # of a manifest; as for dataset=table
