_target_: sg.methods.DNI
backprop_mix: 0.0
warmup_steps: 0
handover_steps: 0
predictor_lr_factor: 1.0
buffer: 8
refresh: 1
