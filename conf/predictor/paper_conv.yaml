# The model of Jaderberg et al. (2017) for convolutional networks.
_target_: sg.predictors.Conv
_partial_: true
hidden: null
depth: 2
kernel: 5
conditioned: false
batch_norm: true
normalize: false
