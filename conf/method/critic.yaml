_target_: sg.methods.Sobolev
gradient_weight: 0.0
value_weight: 1.0
hidden: 128
grid: 4
predictor_lr_factor: 1.0
