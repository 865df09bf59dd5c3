_target_: sg.methods.Backprop
