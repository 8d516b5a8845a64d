# No debugging, as when debug is not given. Use it to undo an experiment's debug settings.
quick: false
overfit: false
nans: false
