_target_: ropeway.pipelines.data.readers.image_masks.load
path: ???  # holds images/ and masks/ or the like, maybe with train, val and test
fit: stretch  # how a pair gets to dataset.image_size: stretch, or pad with ignored pixels
channels: null  # 1 or 3; null is 1 if every training image is grey
ignore_label: auto  # a value or "#rrggbb"; auto is 255 beside small class numbers; null is none
classes: null  # the masks' values, such as [0, 1, 2]; null finds them in the training masks
threshold: null  # make two classes: values from this one up become 255, and the rest 0
images: null  # the name of the images' folders; null knows the usual names
masks: null  # the name of the masks' folders
skip_unpaired: false  # leave out images without a mask, and masks without an image
