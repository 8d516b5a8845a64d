"""Image files, for `image_folder`, `image_masks` and a table's columns of images.

`settings` proposes their field, `cache` decodes them once, and `pairs` finds each one's mask.
"""
