# Six layers and one cut, for about one epoch, with a narrower DNI model. Rates were chosen on validation data.
overrides:
  - data=mnist
  - model=fcn
  - model.layers=6
  - schedule.delay=0
  - train.steps=800
  - train.batch_size=64
  - train.log_every=100
  - train.eval_every=0
  - train.checkpoint_every=0
variants:
  No backprop: [method=frozen, optim.lr=3e-3]
  Backprop: [method=backprop, optim.lr=3e-3]
  DNI: [method=dni, predictor=paper_dni, predictor.hidden=128, optim.lr=3e-4]
grid:
  injection.after: [layer1, layer2, layer3, layer4, layer5]
  seed: [0, 1, 2]
