_target_: sg.models.ResNet
blocks: 8
width: 16  # of the first third of the blocks; it doubles twice
