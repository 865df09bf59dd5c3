_target_: sg.methods.DFA
