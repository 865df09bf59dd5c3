_target_: sg.predictors.auto
_partial_: true
