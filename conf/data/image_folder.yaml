_target_: sg.data.image_folder
path: ???  # holds CLASS/, or train/CLASS/ and optionally val/CLASS/ and test/CLASS/
size: 32  # images are scaled and cropped to this square
grayscale: false
val_size: null  # a tenth of the training samples, at most 5,000; unused if the data has its own
num_workers: 0
background: white  # the colour behind transparent pixels; null ignores transparency
bit_depth: null  # the bits that 16-bit images use; null: those of the brightest pixel
ignore: null  # names or patterns of unusable files and folders to leave out
crop: 0  # pixels of padding for a random crop of training images
flip: false  # mirror half of the training images
normalize: false  # by the mean and deviation of each channel in the training images
