_target_: sg.data.cifar10_jpeg
root: null  # $SG_DATA_ROOT, else the user's cache
val_size: 5000
crop: 0  # pixels of padding for a random crop of training images
flip: false  # mirror half of the training images
normalize: false  # by the mean and deviation of each channel in the training images
