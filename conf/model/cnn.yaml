_target_: sg.models.CNN
layers: 3  # counts the output layer
channels: 128
