_target_: sg.predictors.MLP
_partial_: true
hidden: 256
depth: 1
conditioned: true
batch_norm: false
normalize: true
