_target_: sg.models.RNN
cell: lstm  # or gru
width: 64
layers: 1
embedding: 32  # for tokens
every_step: null  # whether each step has a label; null: only for tokens
