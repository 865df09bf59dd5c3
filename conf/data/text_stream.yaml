_target_: sg.data.text_stream
path: null  # a UTF-8 file, or a folder of train, valid and test files; null: tiny Shakespeare
root: null  # where tiny Shakespeare is: $SG_DATA_ROOT, else the user's cache
context: 40  # characters of each stream in one batch
val_fraction: 0.05
test_fraction: 0.05
ignore: null  # names or patterns of other files in the folder
