_target_: sg.data.from_datasets
train: ???  # {_target_: my_module.MyDataset, ...}
val: null
test: null
num_outputs: null  # classes or vocabulary size; found from the data for regression
val_size: null  # a tenth of the training samples, at most 5,000; unused if the data has its own
val_from: null  # data.train without its augmentation, to read the held-out samples from
name: null
collate_fn: null  # a dotted path, such as my_module.pad
num_workers: 0
timeout: 300.0  # seconds to wait for a worker's batch
