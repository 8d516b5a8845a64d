# What is null here is worked out from the file, or refused where that would be a guess.
# A column is given by its name, or by its index from 0.
_target_: ropeway.pipelines.data.readers.tabular.load
path: ???  # a CSV, Parquet or Excel file, or a folder with train and maybe val and test files
label_column: null  # one column, or a list
id_column: null  # one or a list: no input, and copied into the predictions
ignore_columns: []
split_column: null  # holds train, val or test for each row
group_column: null  # rows with the same value stay in one split
time_column: null  # the earliest rows train, and the latest test
number_columns: null  # this and the next three say what columns are, whatever they look like
category_columns: null
boolean_columns: null
date_columns: null
na_is_value: null  # columns of words in which NA is a word
na_is_missing: null  # columns of words in which NA is a gap
missing_values: null  # further cells that mean a gap, such as [-999, unknown]
day_first: null  # true reads 01/02/2024 as 1 February
one_hot_limit: null  # a column with more categories is embedded; null is 32
shape: null  # of one example, such as [28, 28, 1]
header: null  # true or false
decimal: null  # "." or ","
encoding: null  # such as cp1251; null is UTF-8, UTF-16 with its mark, or else cp1252
sheet: null  # of a workbook; null is the first that is not empty
