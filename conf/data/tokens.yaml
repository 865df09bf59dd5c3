_target_: sg.data.tokens
path: ???  # UTF-8 text, token ids in a .bin or .npy file, or a folder of train, valid and test files
tokenizer: null  # a name on the Hugging Face Hub, or a folder
context: 128  # tokens in one sample
vocab_size: null  # null: the tokeniser's
dtype: null  # of the ids in a .bin file, such as uint16
val_fraction: 0.05
test_fraction: 0.05
max_held_out: 1000000  # tokens that each of the two fractions takes at most
ignore: null  # names or patterns of other files in the folder
