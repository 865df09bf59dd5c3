_target_: sg.data.mnist
root: null  # $SG_DATA_ROOT, else the user's cache
val_size: 5000
mirror: https://ossci-datasets.s3.amazonaws.com/mnist/
timeout: 30.0  # seconds of silence that end a download
