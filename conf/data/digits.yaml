_target_: sg.data.digits
root: null  # unused: the data comes with scikit-learn
val_size: 150
crop: 0  # pixels of padding for a random crop of training images
flip: false  # mirror half of the training images
normalize: false  # by the mean and deviation of each channel in the training images
