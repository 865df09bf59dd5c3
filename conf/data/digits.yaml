_target_: sg.data.digits
root: null  # unused: the data comes with scikit-learn
val_size: 150
