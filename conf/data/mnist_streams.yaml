_target_: sg.data.mnist_streams
root: null  # $SG_DATA_ROOT, else the user's cache
period: 4  # digits for each fast report, and fast reports for each slow one
val_size: 5000
