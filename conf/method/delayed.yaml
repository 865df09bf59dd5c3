_target_: sg.methods.Delayed
recompute: false
constant: false  # true: every stage is schedule.delay steps late
compensation: none  # none, error_feedback or look_ahead
