_target_: sg.data.tiny_shakespeare
root: null  # $SG_DATA_ROOT, else the user's cache
context: 128  # characters in one sample
val_fraction: 0.05
test_fraction: 0.05
mirror: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/
timeout: 30.0  # seconds of silence that end a download
