_target_: sg.data.npz
path: ???  # holds x and y, and optionally x_val, y_val, x_test and y_test
val_size: null  # a tenth of the training samples, at most 5,000; unused if the data has its own
