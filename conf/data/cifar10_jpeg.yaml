_target_: sg.data.cifar10_jpeg
root: null  # $SG_DATA_ROOT, else the user's cache
val_size: 5000
