_target_: sg.data.recall
pairs: 8  # of a key and a value, in one sequence
symbols: 16  # different keys, and as many values
samples: 100000  # for training; validation and test have 2,000 each
seed: 0  # of the sequences; the run's seed leaves them as they are
