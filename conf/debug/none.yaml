# No debugging, as without the group. It undoes an experiment's choice.
