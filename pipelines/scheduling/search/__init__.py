"""The points that a sweep tries: all of a grid, or those that Optuna draws."""
