# The cDNI model of Jaderberg et al. (2017) for fully connected networks.
_target_: sg.predictors.Linear
_partial_: true
conditioned: true
normalize: false
