# How late may a predictor learn, or a true gradient arrive?
overrides:
  - data=fashion_mnist
  - model=fcn
  - model.width=128
  - train.batch_size=128
  - train.steps=6000
  - train.eval_every=1000
  - train.checkpoint_every=0
variants:
  DNI with critics: [method=dni]
  DNI with linear predictors: [method=dni, predictor=linear]
  Corrected: [method=corrected]
  Delayed gradients: [method=delayed]
  Delayed gradients with Muon: [method=delayed, optim=muon]
grid:
  schedule.delay: [0, 1, 4, 16]
  seed: [0]
