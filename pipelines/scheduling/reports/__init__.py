"""What parent runs hold: a sweep's leaderboard and plots, and a pipeline's lineage and picture."""
