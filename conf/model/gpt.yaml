_target_: sg.models.GPT
blocks: 4
width: 128
heads: 4
dropout: 0.0
