_target_: sg.methods.SGProp
alpha: 0.01
predictor_lr_factor: 1.0
refresh: 1
