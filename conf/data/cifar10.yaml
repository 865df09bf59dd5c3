_target_: sg.data.cifar10
root: null  # $SG_DATA_ROOT, else the user's cache
val_size: 5000
mirror: https://www.cs.toronto.edu/~kriz/
timeout: 30.0  # seconds of silence that end a download
