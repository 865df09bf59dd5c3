# The DNI model of Jaderberg et al. (2017) for fully connected networks.
_target_: sg.predictors.MLP
_partial_: true
hidden: 1024
depth: 2
conditioned: false
batch_norm: true
normalize: false
