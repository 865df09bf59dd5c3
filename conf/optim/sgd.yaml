_target_: torch.optim.SGD
_partial_: true
lr: 0.05
momentum: 0.9
dampening: 0.0
weight_decay: 0.0
nesterov: false
