# The default method=dni against backprop and local heads, on a small ResNet.
overrides:
  - data=fashion_mnist
  - model=resnet
  - model.width=8
  - train.batch_size=32
  - train.steps=800
  - optim.lr=3e-3
  - train.eval_every=0
variants:
  backprop: [method=backprop, "injection.after=[]"]
  dni-4: [method=dni, injection.stages=4]
  dni-8: [method=dni, injection.stages=8]
  local-4: [method=local, injection.stages=4]
  local-8: [method=local, injection.stages=8]
grid:
  seed: [0, 1, 2]
