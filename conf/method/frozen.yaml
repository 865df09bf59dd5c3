_target_: sg.methods.Frozen
