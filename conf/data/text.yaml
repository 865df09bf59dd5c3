_target_: sg.data.text
path: ???  # a UTF-8 file, or a folder of train, valid and test files
context: 128  # characters in one sample
val_fraction: 0.05
test_fraction: 0.05
ignore: null  # names or patterns of other files in the folder
