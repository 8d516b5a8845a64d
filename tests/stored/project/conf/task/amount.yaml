_target_: mine.Amount
noise: 0.1
