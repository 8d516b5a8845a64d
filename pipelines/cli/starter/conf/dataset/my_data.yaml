_target_: my_data.load
count: 1500
noise: 0.2
