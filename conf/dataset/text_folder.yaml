_target_: ropeway.pipelines.data.readers.text_folder.load
path: ???  # a folder with one subfolder of .txt files per class, optionally under train, val and test
encoding: null  # the text encoding, as for dataset=table
