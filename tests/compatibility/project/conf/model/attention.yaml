_target_: mine.Attention
