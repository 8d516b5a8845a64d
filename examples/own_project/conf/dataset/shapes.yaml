_target_: shapes.load
count: 600
