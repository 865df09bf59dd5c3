# The first 5,000 steps of full_mnist_fcn.yaml.
overrides:
  - data=mnist
  - model=fcn
  - schedule.delay=0
  - optim.lr=3e-5
  - lr_schedule.horizon=500000
  - train.steps=5000
  - train.batch_size=256
  - train.log_every=500
  - train.eval_every=1000
  - train.checkpoint_every=0
  - train.select_by=null
variants:
  No backprop: [method=frozen]
  Backprop: [method=backprop]
  DNI: [method=dni, predictor=paper_dni]
  cDNI: [method=dni, predictor=paper_cdni]
grid:
  model.layers: [3, 4, 5, 6]
  seed: [0]
