_target_: ropeway.pipelines.data.readers.image_masks.load
path: ???  # a folder with images/ and masks/ (or similar names), optionally split into train, val and test
fit: stretch  # how images and masks are resized to dataset.image_size: stretch, or pad (the padding is ignored)
channels: null  # 1 or 3; null is 1 if every training image is grey
bit_depth: null  # how many bits the values in 16-bit image files use, such as 12; null is as for any pretrained run, or else 16, and stops if the images would be dark
ignore_label: auto  # the mask value or "#rrggbb" colour to ignore; auto ignores 255 if the other values are small class numbers; null ignores nothing
classes: null  # the mask values that are classes, such as [0, 1, 2]; null finds them in the training masks
threshold: null  # binarise the masks: values at or above this become 255, and the rest 0
images: null  # the name of the image folders; null looks for common names, such as images or JPEGImages
masks: null  # the name of the mask folders; null looks for common names, such as masks or labels
skip_unpaired: false  # leave out images without a mask, and masks without an image
score_resized: false  # true scores the masks as they are resized for the model, which is quicker and hides what resizing has lost
