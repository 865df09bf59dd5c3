_target_: sg.data.fashion_mnist
root: null  # $SG_DATA_ROOT, else the user's cache
val_size: 5000
mirror: http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/
timeout: 30.0  # seconds of silence that end a download
