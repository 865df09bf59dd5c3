_target_: sg.methods.Delayed
recompute: false
