_target_: sg.data.image_folder
path: ???  # holds CLASS/, or train/CLASS/ and optionally val/CLASS/ and test/CLASS/
size: 32  # images are scaled and cropped to this square
grayscale: false
val_size: null  # a tenth of the training samples, at most 5,000; unused if the data has its own
num_workers: 0
