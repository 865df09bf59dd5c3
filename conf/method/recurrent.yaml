_target_: sg.methods.RecurrentDNI
window: 4  # null: full BPTT
synthetic: true  # false: truncated BPTT
predictor_lr_factor: 1.0
lookahead: 1  # upcoming labels that a predictor is told
positions: 1  # edges of a batch that have a predictor of their own
scale: 1.0
scale_target: true
auxiliary: 0.0
curriculum: null  # copy or repeat_copy, with data=symbols
