_target_: mine.sensors
