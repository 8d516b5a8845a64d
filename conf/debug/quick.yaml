# Runs a few steps of every phase, and stores nothing in MLflow.
quick: true
