# The paper's protocol for fully connected networks on CIFAR-10.
overrides:
  - data=cifar10
  - model=fcn
  - model.width=1000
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
  DNI: [method=dni, predictor=paper_dni, predictor.depth=1, predictor.hidden=4000]
  cDNI: [method=dni, predictor=paper_dni, predictor.depth=1, predictor.hidden=4000, predictor.conditioned=true]
grid:
  model.layers: [3, 4, 5, 6]
  seed: [0]
