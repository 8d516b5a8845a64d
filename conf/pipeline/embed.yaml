# Writes the vectors that a model's head is given, for the examples in input. It needs from_run, or model.pretrained.
output: null  # where to write a copy of the run's embeddings.parquet
overwrite: false  # whether output may replace a file that Ropeway did not write, or that was changed since
columns: null  # for a text model that was not trained on a table: the input's columns to read; null is its free text
stages:
  embed:
    _target_: ropeway.pipelines.stages.embed.Embed
