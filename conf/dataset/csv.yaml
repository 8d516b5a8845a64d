# Another name for dataset=table.
defaults:
  - table
