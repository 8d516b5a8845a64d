# A table of examples. Null settings are inferred from the file; if that would be a guess, the run stops and asks.
# A column is given by its name, or by its index from 0.
_target_: ropeway.pipelines.data.readers.tabular.load
path: ???  # a CSV, Parquet or Excel file, or a folder with a train file and optional val and test files
label_column: null  # the column to predict, or a list of them
id_column: null  # an id column, or a list of them: copied into the predictions, and not used as input
ignore_columns: []
split_column: null  # a column that says train, val or test for each row
group_column: null  # rows with the same value in this column stay in the same split
time_column: null  # split by this column: the earliest rows for training, and the latest for testing
weight_column: null  # a column of numbers that says how much each row counts, in the loss and in the scores
number_columns: null  # columns to read as numbers, whatever type is detected
category_columns: null  # columns to read as categories, whatever type is detected
boolean_columns: null  # columns to read as booleans, whatever type is detected
date_columns: null  # columns to read as dates, whatever type is detected
text_columns: null  # columns to read as text; with null, model=auto and model=bert take the free text that tells something, and other models none
image_columns: null  # columns whose cells are the paths of image files
fit: auto  # how those images are resized to dataset.image_size: pad, stretch or crop; auto is as for any pretrained weights, or else pad
channels: null  # 1 or 3; null is 1 for a column whose training images are all grey
bit_depth: null  # how many bits the values in 16-bit image files use, such as 12; null is as for any pretrained run, or else 16, and stops if the images would be dark
keep_row_numbers: false  # true reads a column that only numbers the rows as an input, unless its name says that it is an id
simple_columns: false  # true lets a heading alone mark an id, ignores the types that a Parquet file declares, takes any consecutive whole labels as classes, and makes fewer checks, as for a last row of totals
na_is_value: null  # text columns in which NA is a real value
na_is_missing: null  # text columns in which NA means a missing value
missing_values: null  # extra cell values that count as missing, such as [-999, unknown]
day_first: null  # true reads 01/02/2024 as 1 February
one_hot_limit: null  # a column with more categories than this is embedded instead of one-hot encoded; null is 32
shape: null  # the shape to give each row's inputs, such as [28, 28, 1]
header: null  # whether the first row is a header: true or false
decimal: null  # the decimal separator: "." or ","
encoding: null  # the text encoding, such as cp1251, or a list to choose from; null detects it
sheet: null  # the Excel sheet to read; null is the first that is not empty
