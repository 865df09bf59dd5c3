_target_: sg.methods.Unlocked
p: 1.0
input_hidden: 256
input_depth: 1
predictor_lr_factor: 1.0
refresh: 1
