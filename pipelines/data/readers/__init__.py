"""The dataset readers, which find the user's examples and propose a field for each input.

Each module here has the `_target_` of a file in `conf/dataset/`, which returns a `Source`. Start
with `diabetes`, and then `text_folder`. What the readers share is in these folders, each of which
may import only those above it:

| Folder | Holds |
|---|---|
| `sources` | The checks and the fields that every source gets, also a user's own |
| `files` | Finding, downloading and opening files, and the splits and classes in their names |
| `arrays` | IDX and NumPy files |
| `images` | Image files and their cache |
| `tables` | CSV, Parquet and Excel files, and what each column is |
| `texts` | Corpora and chats as tokens, and tokenizers' files |

This package may import the rest of `data`, and whatever `data` may import. No reader unpickles.
"""
