"""The stages: what one job of a pipeline does, such as training or exporting, and its reports.

A stage is a module or a folder, named as its `pipeline=` option. Read `stage` for what all have in
common. `loading` and `edits` open stored models, and `output_files` writes to a user's folder.

This is where training meets tracking. Stages may import both, and everything beneath them.
"""
