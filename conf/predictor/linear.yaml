_target_: sg.predictors.Linear
_partial_: true
conditioned: true
normalize: true
