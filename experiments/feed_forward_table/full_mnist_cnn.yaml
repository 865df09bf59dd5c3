# The paper's protocol for convolutional networks on MNIST.
overrides:
  - data=mnist
  - model=cnn
  - model.channels=64
  - schedule.delay=0
  - optim.lr=3e-5
  - train.steps=500000
  - train.batch_size=256
  - train.log_every=1000
  - train.eval_every=10000
  - train.checkpoint_every=10000
  - train.select_by=null
variants:
  No backprop: [method=frozen]
  Backprop: [method=backprop]
  DNI: [method=dni, predictor=paper_conv]
  cDNI: [method=dni, predictor=paper_conv, predictor.conditioned=true]
grid:
  model.layers: [3, 4]
  seed: [0]
