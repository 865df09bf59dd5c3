# The default method=dni against backprop, on fully connected networks cut after every layer, for 23 epochs.
overrides:
  - data=fashion_mnist
  - model=fcn
  - model.width=128
  - train.batch_size=128
  - train.steps=10000
  - train.eval_every=1000
  - train.checkpoint_every=0
variants:
  backprop: [method=backprop, "injection.after=[]"]
  backprop for twice as long: [method=backprop, "injection.after=[]", train.steps=20000]
  dni: [method=dni]
  local: [method=local]
grid:
  model.layers: [4, 21]
  seed: [0]
