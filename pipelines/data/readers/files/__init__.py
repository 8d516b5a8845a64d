"""What every kind of dataset needs of files. Start with `finding`.

`finding` lists files and reads their names, `class_folders` labels them by their folders, and
`opening` unpacks and decodes them. Nothing here imports the rest of `readers`.
"""
