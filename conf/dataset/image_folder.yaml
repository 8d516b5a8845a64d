_target_: ropeway.pipelines.data.readers.image_folder.load
path: ???  # a folder with one subfolder per class, optionally under train, val and test; or a manifest CSV
fit: auto  # how images are resized to dataset.image_size: pad, stretch or crop; auto is as for any pretrained weights, or else pad
channels: null  # 1 or 3; null is 1 if every training image is grey
bit_depth: null  # how many bits the values in 16-bit image files use, such as 12; null is as for any pretrained run, or else 16, and stops if the images would be dark
encoding: null  # the manifest's text encoding, as for dataset=table
scale_each_image: false  # true gives each image of floats a scale of its own; false measures one scale for all
