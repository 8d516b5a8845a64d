_target_: my_model.MyModel
width: 64
