# A cut after every n-th layer.
every: 1
