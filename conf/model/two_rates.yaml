_target_: sg.models.TwoRates
width: 64
message: 16  # numbers in one message
