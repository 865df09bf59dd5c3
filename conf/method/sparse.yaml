_target_: sg.methods.Sparse
p: 0.2
predictor_lr_factor: 1.0
refresh: 1
