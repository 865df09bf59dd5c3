# The default method=dni against backprop, on fully connected networks cut after every layer.
overrides:
  - model=fcn
  - model.width=128
  - train.batch_size=128
  - train.steps=1500
  - train.select_by=null
variants:
  backprop: [method=backprop, "injection.after=[]"]
  dni: [method=dni]
grid:
  data: [mnist, fashion_mnist]
  model.layers: [4, 6, 21]
  seed: [0, 1, 2]
