_target_: mine.Normed
