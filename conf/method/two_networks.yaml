_target_: sg.methods.TwoNetworks
arm: dni  # locked, no_feedback or dni
predictor_lr_factor: 1.0
scale: 1.0
