_target_: sg.methods.Corrected
predictor_lr_factor: 1.0
