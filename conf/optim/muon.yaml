_target_: sg.optim.muon
_partial_: true
lr: 3e-3
adamw_lr: null  # for embeddings, readouts, vectors, convolutions and predictors; null: lr
weight_decay: 0.01
momentum: 0.95
nesterov: true
adjust_lr_fn: match_rms_adamw  # or original, with lr near 0.02 and an adamw_lr
betas: [0.9, 0.999]
