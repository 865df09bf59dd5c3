_target_: sg.predictors.Critic
_partial_: true
hidden: 128
label_weight: 1.0
grid: 4
