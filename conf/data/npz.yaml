_target_: sg.data.npz
path: ???  # holds x and y, and optionally x_val, y_val, x_test and y_test
val_size: null  # a tenth of the training samples, at most 5,000; unused if the data has its own
task: auto  # or classification, or regression
channels: auto  # of inputs with four axes: first (NCHW) or last (NHWC)
ignore: null  # names or patterns of other arrays in the file
crop: 0  # pixels of padding for a random crop of training images
flip: false  # mirror half of the training images
normalize: false  # by the mean and deviation of each channel in the training images
