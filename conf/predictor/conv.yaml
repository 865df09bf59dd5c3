_target_: sg.predictors.Conv
_partial_: true
hidden: null
depth: 1
kernel: 3
conditioned: true
batch_norm: false
normalize: true
