# No debugging, as without the group. It undoes an experiment's settings under debug.
quick: false
overfit: false
nans: false
