# How late may a predictor learn, or a true gradient arrive?
overrides:
  - data=fashion_mnist
  - model=fcn
  - model.width=128
  - train.batch_size=128
  - train.steps=1500
  - train.eval_every=0
variants:
  DNI with critics: [method=dni]
  DNI with linear predictors: [method=dni, predictor=linear]
  Delayed gradients: [method=delayed]
grid:
  schedule.delay: [0, 1, 4, 16, 64]
  seed: [0, 1, 2]
