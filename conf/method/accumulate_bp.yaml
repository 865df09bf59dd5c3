_target_: sg.methods.AccumulateBP
trace_decay: 1.0  # lambda
discount: 0.9  # gamma
scale: 0.1
predictor_lr_factor: 1.0
