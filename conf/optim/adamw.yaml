_target_: torch.optim.AdamW
_partial_: true
lr: 1e-3
betas: [0.9, 0.999]
eps: 1e-8
weight_decay: 0.01
amsgrad: false
