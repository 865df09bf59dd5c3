_target_: sg.models.FCN
layers: 4  # counts the output layer
width: 256
dropout: 0.0
batch_norm: true
activation: relu  # relu, gelu, tanh, sigmoid or none
