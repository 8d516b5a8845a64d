"""Finding the documents of a corpus, and cutting its cached tokens into windows."""
