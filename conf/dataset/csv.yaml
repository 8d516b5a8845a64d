# What is null here is worked out from the file, or refused where that would be a guess.
_target_: ropeway.pipelines.data.readers.tabular.load
path: ???  # a file, or a folder with train.csv and maybe val.csv and test.csv
label_column: null  # a name or an index from 0, or a list of them
ignore_columns: []
shape: null  # of one example, such as [28, 28, 1]
header: null  # true or false
decimal: null  # "." or ","
encoding: null  # such as cp1251; null is UTF-8, UTF-16 with its mark, or else cp1252
