_target_: distillation.Distillation
temperature: 2.0
