_target_: sg.data.symbols
bits: 2  # in one symbol
longest: 32  # symbols in a curriculum's last level
