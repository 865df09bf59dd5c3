# The first 5,000 steps of full.yaml.
overrides:
  - data=mnist
  - model=fcn
  - model.layers=6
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
grid:
  injection.after: [layer1, layer2, layer3, layer4, layer5]
  seed: [0]
